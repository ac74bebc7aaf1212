"""elasticsearch-py: the bulk helper, then the single-document calls. Arguments: URL INDEX FILE."""

import json
import os
import sys
from pathlib import Path

from elasticsearch import ConflictError, Elasticsearch, NotFoundError, helpers

url, index, path = sys.argv[1:]
unnamed, named, *rest = map(json.loads, Path(path).read_bytes().splitlines())
# The default of 10 s would make the test depend on the speed of the machine.
client = Elasticsearch(url, request_timeout=120)


def refusal(kind, call, **arguments):
    try:
        reply = call(index=index, **arguments)
    except kind as error:
        return error.body
    raise AssertionError(f"expected {kind.__name__}, got {reply}")


actions = ({"_index": index, "_source": document} for document in rest)
results = list(helpers.parallel_bulk(client, actions, chunk_size=50))
assert [item["index"]["status"] for _, item in results] == [201] * len(rest), results

reply = client.index(index=index, document=unnamed)
assert (reply.meta.status, reply["result"]) == (201, "created"), reply
assert reply.meta.headers["location"] == f"/{index}/_doc/{reply['_id']}", reply.meta
assert client.get(index=index, id=reply["_id"])["_source"] == unnamed

name = "a/b é"
reply = client.create(index=index, id=name, document={"n": named["n"]})
assert (reply["_id"], reply["result"]) == (name, "created"), reply
body = refusal(ConflictError, client.create, id=name, document={})
assert body["error"]["type"] == "version_conflict_engine_exception", body
assert client.update(index=index, id=name, doc=named)["result"] == "updated"

assert client.index(index=index, id="gone", document={})["result"] == "created"
assert client.delete(index=index, id="gone")["result"] == "deleted"
if "SPOOLED" not in os.environ:
    assert refusal(NotFoundError, client.delete, id="gone")["result"] == "not_found"
