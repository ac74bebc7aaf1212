//! A reply counts for a success, or for a reason to send again, only as far as it proves that.

use bulkweir_loadtest::message;
use bulkweir_loadtest::node::{Fault, Node, PIPELINE_DROP_MARK, PIPELINE_FAIL_MARK};
use serde_json::json;

use crate::bodies::{bulk, create_in, documents, gzip, index};
use crate::rig::{HOLDS, ONE_SLOT, Rig, elasticsearch, opensearch, rejected_items};
use crate::support::{Gateway, Proxy, Request};

#[tokio::test]
async fn a_pipelines_error_that_looks_like_a_shards_goes_to_its_own_action() {
    let rig = Rig::start().await;
    let failed = |id, status, kind| json!({"index": {"_index": "t", "_id": id, "status": status, "error": {"type": kind}}});
    let items = [failed("b", 403, "cluster_block_exception"), failed("a", 400, "parse_exception")];
    let reply = json!({"took": 1, "ingest_took": 1, "errors": true, "items": items});
    rig.node.push_fault(Fault::Refuse(message::Reply::new(200, reply.to_string())));
    let request = bulk([index("a", json!({})), index("b", json!({}))].concat());
    rig.send(&request).await.assert_items(&[400, 403]);
}

#[tokio::test]
async fn a_409_is_the_proxys_own_copy_only_if_it_says_that_the_document_exists() {
    let rig = Rig::start().await;
    for (kind, reason, status) in [
        ("status_exception", "Trained model [m] is not deployed", 409),
        ("version_conflict_engine_exception", "required seqNo [1], but no document was found", 409),
        ("version_conflict_engine_exception", "version conflict, document already exists", 201),
    ] {
        rig.node.push_fault(Fault::items([0], 409, kind, reason));
        rig.send(&create_in("t")).await.assert_items(&[status]);
    }
}

#[tokio::test]
async fn an_error_of_an_unknown_type_is_relayed_after_one_attempt() {
    let rig = Rig::start().await;
    for agent in ["Logstash/9.0.0", "Fluent-Bit"] {
        rig.node.push_fault(Fault::items([0], 500, "runtime_exception", "grok was interrupted"));
        let reply = rig.send(&documents(agent, 2).agent(agent)).await;
        reply.assert_items(&[500, 201]);
        assert_eq!(reply.items()[0]["error"]["type"], "runtime_exception");
        assert_eq!(rig.batches_with(&[agent]), 1);
    }
}

#[tokio::test]
async fn what_a_pipeline_ends_is_answered_to_its_own_action_with_or_without_ids() {
    let fails = |n: u32| json!({PIPELINE_FAIL_MARK: n});
    for (ids, action) in [
        ("auto", json!({"index": {}})),
        ("never", json!({"index": {}})),
        ("auto", json!({"index": {"_id": "same"}})),
    ] {
        let toml = format!("{ONE_SLOT}{HOLDS}[[index]]\npattern = 't'\nids = '{ids}'");
        let rig = Rig::on(opensearch(), &toml).await;
        rig.put("/_ingest/pipeline/p", json!({"processors": []}));
        rig.put("/t", json!({"settings": {"default_pipeline": "p"}}));
        let of = |sources: &[_]| bulk(sources.iter().cloned().flat_map(|it| [action.clone(), it]));
        let dropped = json!({PIPELINE_DROP_MARK: 1});
        let mixed = of(&[fails(3), dropped.clone(), fails(4), dropped.clone()]);
        let [first, second, dropped, mixed] =
            rig.together([&of(&[fails(1)]), &of(&[fails(2)]), &of(&[dropped]), &mixed]).await;

        dropped.assert_items(&[200]);
        mixed.assert_items(&[500, 200, 500, 200]);
        for (reply, position, n) in
            [(&first, 0, 1), (&second, 0, 2), (&mixed, 0, 3), (&mixed, 2, 4)]
        {
            assert_eq!(reply.items()[position]["error"]["reason"], format!("refused {}", fails(n)));
        }
        let has_distinct_ids = ids == "auto" && action["index"]["_id"].is_null();
        assert_eq!(rig.batches().len() == 1, has_distinct_ids, "{ids} {action}");
    }
}

#[tokio::test]
async fn a_rejection_that_may_follow_a_write_is_relayed_for_a_bulk_that_cannot_be_repeated() {
    let error = r#"{"error":{"type":"rejected_execution_exception","reason":"[shard_detail=[t][0][C]]"},"status":429}"#;
    let smile = [b":)\n\x05\xfa", error.as_bytes()].concat();
    for (header, body) in [
        (("content-encoding", "gzip"), gzip(error.as_bytes())),
        (("content-type", "application/smile"), smile),
        (("content-type", "application/json"), error.into()),
    ] {
        let rig = Rig::with(HOLDS).await;
        let mut rejection = message::Reply::new(429, body.clone());
        rejection.headers.insert(header.0, header.1.parse().unwrap());
        rig.node.push_fault(Fault::Replace(rejection));
        let reply = rig.send(&documents("a", 2).query("format=json")).await;
        assert_eq!(
            (reply.status, reply.header(header.0), &reply.body),
            (429, Some(header.1), &body)
        );
        assert_eq!(rig.node.count("t"), 2);
    }
}

#[tokio::test]
async fn a_gateways_404_costs_a_request_neither_its_ids_nor_its_unwritten_actions() {
    let not_found = || Fault::Refuse(message::Reply::new(404, "no route"));
    let (rig, request) = (Rig::start().await, documents("a", 2));
    rig.node.push_fault(not_found());
    rig.node.push_fault(Fault::Close);
    assert_eq!(rig.send(&request).await.status, 404);
    rig.send(&request).await.assert_items(&[201; 2]);
    assert_eq!(rig.node.count("t"), 2);

    // Logstash drops an item with a 404, and sends one with a 503 again.
    rig.node.push_fault(rejected_items([1]));
    rig.node.push_fault(not_found());
    rig.send(&request.agent("Logstash/9.0.0")).await.assert_items(&[201, 503]);
}

#[tokio::test]
async fn replies_that_a_gateway_compresses_unasked_are_read() {
    for encoding in ["gzip", "X-GZIP"] {
        compressed_unasked(encoding, gzip).await;
    }
}

#[tokio::test]
async fn replies_in_several_gzip_members_or_either_kind_of_deflate_are_read() {
    use flate2::Compression;
    use flate2::read::{DeflateEncoder, ZlibEncoder};
    fn all(mut encoder: impl std::io::Read) -> Vec<u8> {
        let mut bytes = Vec::new();
        encoder.read_to_end(&mut bytes).unwrap();
        bytes
    }
    compressed_unasked("gzip", |body| body.chunks(50).flat_map(gzip).collect()).await;
    compressed_unasked("deflate", |body| all(ZlibEncoder::new(body, Compression::fast()))).await;
    compressed_unasked("deflate", |body| all(DeflateEncoder::new(body, Compression::fast()))).await;
}

async fn compressed_unasked(encoding: &'static str, compress: fn(&[u8]) -> Vec<u8>) {
    let node = Node::start(elasticsearch()).unwrap();
    let gateway = Gateway::start(&node.url());
    gateway.compress_replies(encoding, compress);
    let rig = Rig { proxy: Proxy::start(&gateway.url()).await, node };
    assert!(rig.gives_ids(&documents("a", 2)).await);
    rig.send(&bulk(index("b", json!({"text": "b".repeat(20_000)})))).await.assert_items(&[201]);
    assert_eq!(rig.batches().len(), 2);

    for filter in ["hits.total", "hits.hits._source"] {
        let search = Request::get(format!("/t/_search?filter_path={filter}"));
        assert_eq!(rig.send(&search).await.json(), rig.direct(&search).await.json());
    }
    let nodes = rig.send(&Request::get("/_nodes/http")).await.text();
    assert!(nodes.contains(&rig.proxy.addr.to_string()), "{nodes}");
}
