//! The proxy's idea of which shard an id belongs to, against the server's.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};

use crate::cluster::{Cluster, unique_name};
use crate::support::{Gateway, Proxy, Request, Serve};
use crate::writer::{self, DOCUMENTS_PER_REQUEST};

const SHARDS: u32 = 24;
const WRITERS: usize = 4;
/// So many that the largest possible batch is well under a tenth of one shard's share.
const REQUESTS: usize = 400;

#[tokio::test]
async fn a_batch_touches_one_shard() {
    let (cluster, index) = (Cluster::shared(), unique_name("steered"));
    cluster.create_index(&index, SHARDS).await;
    // The first batch of each proxy: later its limiter tries wider ones too.
    let mut batches = Vec::new();
    for _ in 0..10 {
        let proxy = steering_proxy(&cluster.url(), &index).await;
        batches.extend(writer::start(proxy.addr, &index, 1, 1).join_all().await);
    }
    let shard_of = shards_by_id(cluster, &index).await;
    cluster.delete(&index).await;
    for ids in batches {
        assert_eq!(ids.iter().map(|id| shard_of[id]).collect::<HashSet<_>>().len(), 1, "{ids:?}");
    }
}

#[tokio::test]
async fn shards_fill_evenly_and_every_id_can_be_fetched() {
    let (cluster, index) = (Cluster::shared(), unique_name("steered"));
    cluster.create_index(&index, SHARDS).await;
    let gateway = Gateway::start(&cluster.url());
    let proxy = steering_proxy(&gateway.url(), &index).await;

    let ids = writer::start(proxy.addr, &index, WRITERS, REQUESTS).join_all().await.concat();
    assert_eq!(ids.len(), WRITERS * REQUESTS * DOCUMENTS_PER_REQUEST);
    assert_eq!(proxy.target(&index).await["steered"], true);
    cluster.assert_holds(&index, &ids).await;
    let shard_of = shards_by_id(cluster, &index).await;
    cluster.delete(&index).await;
    assert_eq!(shard_of.len(), ids.len());

    let mut batches_by_width = BTreeMap::<usize, usize>::new();
    for batch in gateway.bulk_replies().iter().map(|reply| reply.json()) {
        let shard = |item: &Value| shard_of[item["index"]["_id"].as_str().unwrap()];
        let touched: HashSet<_> = batch["items"].as_array().unwrap().iter().map(shard).collect();
        *batches_by_width.entry(touched.len()).or_default() += 1;
    }
    let count = |shard| shard_of.values().filter(|it| **it == shard).count();
    let counts: Vec<_> = (0..SHARDS).map(count).collect();
    let (least, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
    println!(
        "{least} to {most} documents a shard; batches by shards touched: {batches_by_width:?}"
    );
    assert!(most * 10 <= least * 11, "{counts:?}");
}

async fn steering_proxy(upstream: &str, index: &str) -> Proxy {
    Serve::upstream(upstream).args(["--steer", index]).start().await
}

async fn shards_by_id(cluster: Cluster, index: &str) -> HashMap<String, u32> {
    cluster.call(Request::new("POST", format!("/{index}/_refresh"))).await;
    let mut shards = HashMap::new();
    for shard in 0..SHARDS {
        let search = Request::new("POST", format!("/{index}/_search?preference=_shards:{shard}"));
        let found = cluster.call(search.json(&json!({"size": 10_000, "_source": false}))).await;
        let hits = found["hits"]["hits"].as_array().unwrap();
        shards.extend(hits.iter().map(|hit| (hit["_id"].as_str().unwrap().to_owned(), shard)));
    }
    shards
}
