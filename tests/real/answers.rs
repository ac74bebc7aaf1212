//! Each client gets its own answer from a real node, in a shape on which it loses nothing.

use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::cluster::{Cluster, unique_name};
use crate::needs::skips;
use crate::support::{Connection, Proxy, Request, Serve, eventually, ndjson};

const CLIENTS: usize = 15;
const ROUNDS: usize = 20;
const SHORT_HOLDS: &str = "[[profile]]\nuser_agent = '*'\nhold = '1s'";

#[tokio::test]
async fn what_a_pipeline_drops_or_fails_is_answered_to_its_own_action() {
    if skips(&["ingest-common", "lang-painless"]).await {
        return;
    }
    let (cluster, name) = (Cluster::shared(), unique_name("ended"));
    let pipeline = json!({"processors": [
        {"drop": {"if": "ctx.n % 3 == 1"}},
        {"fail": {"if": "ctx.n % 3 == 0", "message": "refused {{n}}"}},
    ]});
    cluster.call(Request::new("PUT", format!("/_ingest/pipeline/{name}")).json(&pipeline)).await;
    cluster.create_index(&name, 1).await;
    for (ids, documents) in [("auto", 1), ("never", 1), ("auto", 6), ("never", 6)] {
        let rules = format!("max_in_flight = 1\n[[index]]\npattern = '*'\nids = '{ids}'");
        let proxy = Serve::upstream(&cluster.url()).config(&rules).start().await;
        let write = |client: usize| {
            let (target, to) = (format!("/{name}/_bulk?pipeline={name}"), proxy.addr);
            async move {
                for round in 0..ROUNDS / documents {
                    let numbers =
                        (0..documents).map(|nth| (client * ROUNDS + round) * documents + nth);
                    let lines =
                        numbers.clone().flat_map(|n| [json!({"index": {}}), json!({"n": n})]);
                    let reply = Request::bulk(&target, ndjson(lines)).send(to).await;
                    for (n, item) in numbers.zip(reply.items()) {
                        let expected = [format!("refused {n}"), "noop".into(), "created".into()];
                        let told = item["result"].as_str().or(item["error"]["reason"].as_str());
                        assert_eq!(told, Some(&*expected[n % 3]), "ids {ids}: {reply:?}");
                    }
                }
            }
        };
        (0..CLIENTS).map(write).collect::<JoinSet<_>>().join_all().await;
        assert!(proxy.metric("bulkweir_merged_requests_total").await > 0.0);
    }
    cluster.delete(&name).await;
    cluster.delete(&format!("_ingest/pipeline/{name}")).await;
}

#[tokio::test]
async fn a_pipeline_that_sets_ids_does_not_mix_up_errors() {
    if skips(&["ingest-common", "lang-painless"]).await {
        return;
    }
    let (cluster, name) = (Cluster::shared(), unique_name("renamed"));
    let pipelines = [
        (name.clone(), json!([{"set": {"field": "_id", "value": "{{to}}"}}])),
        (
            format!("{name}-final"),
            json!([{"fail": {"if": "ctx.end == 'fail'", "message": "{{m}}"}}]),
        ),
    ];
    for (id, processors) in &pipelines {
        let put = Request::new("PUT", format!("/_ingest/pipeline/{id}"));
        cluster.call(put.json(&json!({"processors": processors}))).await;
    }
    let index = json!({
        "settings": {"default_pipeline": pipelines[0].0, "final_pipeline": pipelines[1].0},
        "mappings": {"properties": {"m": {"type": "long"}}},
    });
    cluster.call(Request::new("PUT", format!("/{name}")).json(&index)).await;
    let proxy = Serve::upstream(&cluster.url()).config("max_in_flight = 1").start().await;
    let (target, to) = (format!("/{name}/_bulk"), proxy.addr);
    // Each document takes the id of the next client's. The shard refuses it, or a pipeline does.
    for end in ["", "fail"] {
        let write = |client: usize| {
            let secret = format!("secret of {client}.");
            let source = json!({"to": client + 1, "m": secret, "end": end});
            let bulk = Request::bulk(&target, ndjson([json!({"index": {"_id": client}}), source]));
            async move {
                for _ in 0..5 {
                    let error = bulk.send(to).await.items()[0]["error"].to_string();
                    assert!(error.contains(&secret), "client {client} got {error}");
                }
            }
        };
        (0..CLIENTS).map(write).collect::<JoinSet<_>>().join_all().await;
    }
    cluster.delete(&name).await;
    for (id, _) in pipelines {
        cluster.delete(&format!("_ingest/pipeline/{id}")).await;
    }
}

async fn set_block(cluster: Cluster, index: &str, block: &str, value: Value) {
    let settings = json!({format!("index.blocks.{block}"): value});
    cluster.call(Request::new("PUT", format!("/{index}/_settings")).json(&settings)).await;
}

#[tokio::test]
async fn a_blocked_index_is_told_to_each_shipper_in_the_shape_that_it_can_take() {
    let (cluster, name) = (Cluster::shared(), unique_name("blocked"));
    let [open, blocked] = ["open", "shut"].map(|end| format!("{name}-{end}"));
    for index in [&open, &blocked] {
        cluster.create_index(index, 1).await;
    }
    let proxy = Serve::upstream(&cluster.url()).config(SHORT_HOLDS).start().await;
    for (block, status) in [("read_only_allow_delete", 429), ("write", 403)] {
        set_block(cluster, &blocked, block, true.into()).await;
        // A whole refusal would make these send the earlier parts of their batch again.
        for agent in ["Logstash/9.0.0", "elastic-transport-ruby/8.3.0"] {
            let part = Request::bulk(format!("/{blocked}/_bulk"), "{\"index\":{}}\n{}\n");
            part.header("User-Agent", agent).send(proxy.addr).await.assert_items(&[status]);
        }
        // It takes a 200 with one stored item for delivered.
        let create = |index| [json!({"create": {"_index": index, "_id": block}}), json!({})];
        let chunk = Request::bulk("/_bulk", ndjson([create(&open), create(&blocked)].concat()))
            .header("User-Agent", "Fluent-Bit");
        assert_eq!(chunk.send(proxy.addr).await.status, 429);
        set_block(cluster, &blocked, block, Value::Null).await;
        chunk.send(proxy.addr).await.assert_items(&[409, 201]);
    }
    cluster.delete(&format!("{open},{blocked}")).await;
}

#[tokio::test]
async fn a_client_that_shuts_its_sending_side_is_stored_and_answered() {
    let (cluster, index) = (Cluster::shared(), unique_name("half-closed"));
    cluster.create_index(&index, 1).await;
    let proxy = Proxy::start(&cluster.url()).await;
    let request =
        Request::bulk(format!("/{index}/_bulk"), "{\"index\":{}}\n{}\n").encode(proxy.addr);
    for wants_answer in [true, false].repeat(20) {
        let mut connection = Connection::open(proxy.addr).await.unwrap();
        connection.write(&request).await.unwrap();
        if wants_answer {
            connection.half_close().await;
            connection.reply().await.unwrap().assert_items(&[201]);
        }
    }
    eventually("all are stored", async || cluster.hits(&index, json!({})).await.len() == 40).await;
    cluster.delete(&index).await;
}

#[tokio::test]
async fn a_cap_that_is_moved_or_lifted_holds_nobody_else() {
    let (cluster, index) = (Cluster::shared(), unique_name("capped"));
    let file = tempfile::NamedTempFile::new().unwrap();
    let cap = |client| format!("[[share]]\nclient = '{client}'\nrate = 1\n");
    std::fs::write(&file, cap("old")).unwrap();
    let proxy = Serve::upstream(&cluster.url()).env("BULKWEIR_CONFIG", file.path()).start().await;
    let write = async |client, count| {
        let bulk = Request::bulk(format!("/{index}/_bulk"), "{\"index\":{}}\n{}\n".repeat(count));
        let reply = bulk.header("X-Bulkweir-Client", client).send(proxy.addr).await;
        reply.assert_items(&vec![201; count]);
    };
    write("old", 1000).await;
    for (reloads, rules, client) in
        [(1.0, cap("new") + &cap("old"), "new"), (2.0, String::new(), "old")]
    {
        std::fs::write(&file, rules).unwrap();
        proxy.signal("HUP");
        proxy.until_metric("bulkweir_reloads_total", |count| count == reloads).await;
        write(client, 1).await;
    }
    cluster.delete(&index).await;
}
