//! Forward proxies, and gateways that route by host.
