// Drives go-elasticsearch. Arguments: MODE URLS INDEX FILE.
//
// The modes are those of Mode in job.rs.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/elastic/go-elasticsearch/v9"
	"github.com/elastic/go-elasticsearch/v9/esapi"
	"github.com/elastic/go-elasticsearch/v9/esutil"
)

// The indexer gives the status of a refused request only in the text of its error.
var refusal = regexp.MustCompile(`^flush: \[(\d{3})`)

func main() {
	mode, urls, index := os.Args[1], strings.Split(os.Args[2], ","), os.Args[3]
	documents := strings.Split(strings.TrimSpace(string(must(os.ReadFile(os.Args[4])))), "\n")
	switch mode {
	case "calls":
		calls(urls[0], index, documents)
	case "ship":
		ship(urls, index, documents)
	default:
		log.Fatalf("unknown mode %s", mode)
	}
}

func connect(address string) *elasticsearch.Client {
	return must(elasticsearch.New(elasticsearch.WithAddresses(address)))
}

func calls(address, index string, documents []string) {
	client, text := connect(address), strings.NewReader
	unnamed, named, rest := documents[0], documents[1], documents[2:]
	config := esutil.BulkIndexerConfig{Client: client, Index: index, NumWorkers: 4, FlushBytes: 5000}
	expect(slices.Repeat([]string{"stored"}, len(rest)), ingest(config, rest))

	indexed := read(201, must(client.Index(index, text(unnamed))))
	expect("created", indexed.Result)
	expect(unnamed, string(read(200, must(client.Get(index, indexed.ID))).Source))

	id := "a b é"
	created := read(201, must(client.Create(index, id, text("{}"))))
	expect([]string{id, "created"}, []string{created.ID, created.Result})
	conflict := read(409, must(client.Create(index, id, text("{}"))))
	expect("version_conflict_engine_exception", conflict.Error.Type)
	expect("updated", read(200, must(client.Update(index, id, text(`{"doc":`+named+`}`)))).Result)

	read(201, must(client.Index(index, text("{}"), client.Index.WithDocumentID("gone"))))
	expect("deleted", read(200, must(client.Delete(index, "gone"))).Result)
	if os.Getenv("SPOOLED") == "" {
		expect("not_found", read(404, must(client.Delete(index, "gone"))).Result)
	}
}

func ship(urls []string, index string, documents []string) {
	shares := slices.Collect(slices.Chunk(documents, len(documents)/len(urls)))
	results := make([][]string, len(urls))
	var runs sync.WaitGroup
	for run, address := range urls {
		// One worker, so that a share is one request on any machine.
		config := esutil.BulkIndexerConfig{Client: connect(address), Index: index, NumWorkers: 1}
		runs.Go(func() { results[run] = ingest(config, shares[run]) })
	}
	runs.Wait()
	check(os.WriteFile("results", []byte(strings.Join(slices.Concat(results...), "\n")), 0o644))
}

// ingest returns what the application is told about each document.
func ingest(config esutil.BulkIndexerConfig, documents []string) []string {
	type item = esutil.BulkIndexerItem
	type answer = esutil.BulkIndexerResponseItem
	indexer := must(esutil.NewBulkIndexer(config))
	results := slices.Repeat([]string{"untold"}, len(documents))
	for position, document := range documents {
		check(indexer.Add(context.Background(), item{
			Action:    "index",
			Body:      strings.NewReader(document),
			OnSuccess: func(context.Context, item, answer) { results[position] = "stored" },
			OnFailure: func(_ context.Context, _ item, got answer, err error) {
				results[position] = describe(got.Status, err)
			},
		}))
	}
	check(indexer.Close(context.Background()))
	return results
}

// describe words the failure of an item, or of its whole request if err is set.
func describe(itemStatus int, err error) string {
	if err == nil {
		return fmt.Sprint("item ", itemStatus)
	}
	if status := refusal.FindStringSubmatch(err.Error()); status != nil {
		return "request " + status[1]
	}
	if errors.Is(err, io.EOF) {
		return "closed"
	}
	return fmt.Sprintf("unreadable %q", err)
}

type reply struct {
	ID     string          `json:"_id"`
	Source json.RawMessage `json:"_source"`
	Result string
	Error  struct{ Type string }
}

func read(status int, response *esapi.Response) (body reply) {
	defer response.Body.Close()
	expect(status, response.StatusCode)
	check(json.NewDecoder(response.Body).Decode(&body))
	return body
}

func expect[T any](expected, actual T) {
	if !reflect.DeepEqual(expected, actual) {
		log.Panicf("expected %v, got %v", expected, actual)
	}
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
