//! Look-ups for many credentials and large clusters.
