package clients;

import co.elastic.clients.elasticsearch.ElasticsearchClient;
import co.elastic.clients.json.jackson.Jackson3JsonpMapper;
import co.elastic.clients.transport.BackoffPolicy;
import co.elastic.clients.transport.rest_client.RestClientTransport;
import org.apache.http.HttpHost;
import org.elasticsearch.client.RestClient;

/** Clients of version 8, on the legacy transport. */
final class Clients {
  private Clients() {}

  /** Ignores {@code backoff}, since this transport cannot retry a request on the same node. */
  static ElasticsearchClient connect(String url, BackoffPolicy backoff) {
    var http = RestClient.builder(HttpHost.create(url)).build();
    return new ElasticsearchClient(new RestClientTransport(http, new Jackson3JsonpMapper()));
  }
}
