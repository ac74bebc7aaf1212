package clients;

import co.elastic.clients.elasticsearch.ElasticsearchClient;
import co.elastic.clients.elasticsearch._helpers.bulk.BulkIngester;
import co.elastic.clients.elasticsearch._helpers.bulk.BulkListener;
import co.elastic.clients.elasticsearch._types.ElasticsearchException;
import co.elastic.clients.elasticsearch._types.Result;
import co.elastic.clients.elasticsearch.core.BulkRequest;
import co.elastic.clients.elasticsearch.core.BulkResponse;
import co.elastic.clients.json.JsonData;
import co.elastic.clients.transport.BackoffPolicy;
import co.elastic.clients.transport.TransportException;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executors;
import java.util.regex.Pattern;

/**
 * Drives elasticsearch-java 8 or 9. Arguments: MODE URLS INDEX FILE.
 *
 * <p>The modes are those of {@code Mode} in {@code job.rs}.
 */
public final class Elastic {
  /** The status in the message of either transport's {@code ResponseException}. */
  private static final Pattern STATUS_LINE = Pattern.compile("status line \\[(?:HTTP\\S* )?(\\d+)");

  private Elastic() {}

  /** Fails with an exception if a call does not end as it should. */
  public static void main(String[] arguments) throws Exception {
    var urls = List.of(arguments[1].split(","));
    var index = arguments[2];
    var documents = Files.readAllLines(Path.of(arguments[3]));
    switch (arguments[0]) {
      case "calls" -> calls(urls.get(0), index, documents);
      case "ship" -> ship(urls, index, documents, null);
      case "ship-with-backoff" ->
          ship(urls, index, documents, BackoffPolicy.constantBackoff(50L, 3));
      default -> throw new IllegalArgumentException("unknown mode " + arguments[0]);
    }
  }

  private static void calls(String url, String index, List<String> documents) throws IOException {
    try (var client = Clients.connect(url, null)) {
      var rest = documents.subList(2, documents.size());
      var builder = new BulkIngester.Builder<Integer>().maxOperations(50).maxConcurrentRequests(4);
      expect(Collections.nCopies(rest.size(), "stored"), ingest(client, builder, index, rest));

      var unnamed = JsonData.fromJson(documents.get(0));
      var indexed = client.index(it -> it.index(index).document(unnamed));
      expect(Result.Created, indexed.result());
      var found = client.get(it -> it.index(index).id(indexed.id()), JsonData.class);
      expect(unnamed.toJson(), found.source().toJson());

      var id = "a/b é";
      var created = client.create(it -> it.index(index).id(id).document(Map.of()));
      expect(List.of(id, Result.Created), List.of(created.id(), created.result()));
      try {
        client.create(it -> it.index(index).id(id).document(Map.of()));
        throw new AssertionError("a second create succeeded");
      } catch (ElasticsearchException | IOException conflict) {
        expect("request 409", describe(conflict));
      }
      var named = JsonData.fromJson(documents.get(1));
      var updated = client.update(it -> it.index(index).id(id).doc(named), JsonData.class);
      expect(Result.Updated, updated.result());

      var gone = client.index(it -> it.index(index).id("gone").document(Map.of()));
      expect(Result.Created, gone.result());
      expect(Result.Deleted, client.delete(it -> it.index(index).id("gone")).result());
      if (System.getenv("SPOOLED") == null) {
        expect(Result.NotFound, client.delete(it -> it.index(index).id("gone")).result());
      }
    }
  }

  private static void ship(
      List<String> urls, String index, List<String> documents, BackoffPolicy backoff)
      throws ExecutionException, InterruptedException, IOException {
    int size = documents.size() / urls.size();
    var runs = new ArrayList<Callable<List<String>>>();
    for (var url : urls) {
      var share = documents.subList(runs.size() * size, (runs.size() + 1) * size);
      var builder = new BulkIngester.Builder<Integer>().backoffPolicy(backoff);
      runs.add(
          () -> {
            try (var client = Clients.connect(url, backoff)) {
              return ingest(client, builder, index, share);
            }
          });
    }
    var threads = Executors.newCachedThreadPool();
    var finished = threads.invokeAll(runs);
    threads.shutdown();
    var results = new ArrayList<String>();
    for (var run : finished) {
      results.addAll(run.get());
    }
    Files.write(Path.of("results"), results);
  }

  /** Returns what the application is told about each document. */
  private static List<String> ingest(
      ElasticsearchClient client,
      BulkIngester.Builder<Integer> builder,
      String index,
      List<String> documents) {
    var untold = new ArrayList<>(Collections.nCopies(documents.size(), "untold"));
    var results = Collections.synchronizedList(untold);
    try (var ingester = builder.client(client).listener(new Recorder(results)).build()) {
      for (int position = 0; position < documents.size(); position++) {
        var document = JsonData.fromJson(documents.get(position));
        ingester.add(op -> op.index(it -> it.index(index).document(document)), position);
      }
    }
    return results;
  }

  /** Words the failure of a whole request. */
  private static String describe(Throwable failure) {
    if (failure instanceof ElasticsearchException refusal) {
      return "request " + refusal.status();
    }
    if (failure instanceof TransportException unreadable) {
      return "unreadable " + unreadable.statusCode();
    }
    var status = STATUS_LINE.matcher(String.valueOf(failure.getMessage()));
    if (status.find()) {
      return "request " + status.group(1);
    }
    return failure instanceof IOException ? "closed" : "unreadable " + failure;
  }

  private static void expect(Object expected, Object actual) {
    if (!expected.equals(actual)) {
      throw new AssertionError("expected " + expected + ", got " + actual);
    }
  }

  /** Each operation's context is its position in {@code results}. */
  private record Recorder(List<String> results) implements BulkListener<Integer> {
    @Override
    public void beforeBulk(long id, BulkRequest request, List<Integer> positions) {}

    @Override
    public void afterBulk(
        long id, BulkRequest request, List<Integer> positions, BulkResponse response) {
      for (int at = 0; at < positions.size(); at++) {
        var item = response.items().get(at);
        results.set(positions.get(at), item.error() == null ? "stored" : "item " + item.status());
      }
    }

    @Override
    public void afterBulk(
        long id, BulkRequest request, List<Integer> positions, Throwable failure) {
      positions.forEach(position -> results.set(position, describe(failure)));
    }
  }
}
