package clients;

import co.elastic.clients.elasticsearch.ElasticsearchClient;
import co.elastic.clients.transport.BackoffPolicy;

/** Clients of version 9, on the Rest5 transport. */
final class Clients {
  private Clients() {}

  /** Unless {@code backoff} is null, the transport retries whole requests by it. */
  static ElasticsearchClient connect(String url, BackoffPolicy backoff) {
    var client = ElasticsearchClient.of(config -> config.host(url));
    if (backoff == null) {
      return client;
    }
    return client.withTransportOptions(
        options -> options.retryConfig(retries -> retries.backoffPolicy(backoff)));
  }
}
