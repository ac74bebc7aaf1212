// @elastic/elasticsearch: the bulk helper, then the single-document calls. Arguments: URL INDEX FILE.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { argv, env } from "node:process";

import { Client } from "@elastic/elasticsearch";

const [url, index, path] = argv.slice(2);
const lines = readFileSync(path, "utf8").trimEnd().split("\n");
const [unnamed, named, ...rest] = lines.map((line) => JSON.parse(line));
const client = new Client({ node: url });

const { successful, failed, retry } = await client.helpers.bulk({
  datasource: rest,
  flushBytes: 5000,
  onDocument: () => ({ index: { _index: index } }),
});
assert.deepEqual({ successful, failed, retry }, { successful: rest.length, failed: 0, retry: 0 });

const { statusCode, headers, body } = await client.index({ index, document: unnamed }, { meta: true });
assert.deepEqual([statusCode, body.result], [201, "created"]);
assert.equal(headers.location, `/${index}/_doc/${body._id}`);
assert.deepEqual((await client.get({ index, id: body._id }))._source, unnamed);

const id = "a/b é";
const created = await client.create({ index, id, document: { n: named.n } });
assert.deepEqual([created._id, created.result], [id, "created"]);
await assert.rejects(client.create({ index, id, document: {} }), {
  statusCode: 409,
  message: /version_conflict_engine_exception/,
});
assert.equal((await client.update({ index, id, doc: named })).result, "updated");

assert.equal((await client.index({ index, id: "gone", document: {} })).result, "created");
assert.equal((await client.delete({ index, id: "gone" })).result, "deleted");
if (!env.SPOOLED) {
  await assert.rejects(client.delete({ index, id: "gone" }), { statusCode: 404, message: /not_found/ });
}

await client.close();
