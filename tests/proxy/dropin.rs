//! What makes the proxy pass for the cluster: node lists, compression and header case.

use std::io::Read;

use flate2::read::GzDecoder;
use serde_json::{Value, json};

use crate::bodies::{KIB, documents, gzip, sized};
use crate::canned::Canned;
use crate::rig::Rig;
use crate::support::{Proxy, Reply, Request, Serve};

const CREATED: &[u8] =
    br#"{"took":1,"errors":false,"items":[{"create":{"_index":"t","_id":"1","status":201}}]}"#;

fn addresses(reply: &Reply) -> Vec<Value> {
    let nodes = reply.json()["nodes"].as_object().unwrap().clone();
    nodes.values().map(|node| node["http"]["publish_address"].clone()).collect()
}

#[tokio::test]
async fn a_sniffing_client_is_given_the_address_that_it_called() {
    let rig = Rig::start().await;
    for path in ["/_nodes/http", "/_nodes/_all/http?pretty"] {
        let sniff = Request::get(path).header("Accept-Encoding", "gzip");
        assert_eq!(addresses(&rig.send(&sniff).await), [rig.proxy.addr.to_string()]);
        for (host, address) in [("weir.example", "weir.example:80"), ("[::1]:1", "[::1]:1")] {
            assert_eq!(addresses(&rig.send(&sniff.clone().header("Host", host)).await), [address]);
        }
    }
    let rig = Rig::with("advertise = 'weir.example:443'").await;
    assert_eq!(addresses(&rig.send(&Request::get("/_nodes/http")).await), ["weir.example:443"]);
}

#[tokio::test]
async fn a_reply_is_compressed_only_if_that_was_asked_for() {
    let rig = Rig::start().await;
    for (accepted, is_compressed) in
        [("gzip,deflate", true), ("br, GZIP;q=0.5", true), ("gzip;q=0", false), ("br", false)]
    {
        let mut reply = rig.send(&documents("a", 20).header("Accept-Encoding", accepted)).await;
        assert_eq!(reply.header("content-encoding"), is_compressed.then_some("gzip"));
        assert_eq!(reply.header("content-length"), Some(&*reply.body.len().to_string()));
        if is_compressed {
            let compressed = std::mem::take(&mut reply.body);
            Read::read_to_end(&mut GzDecoder::new(&compressed[..]), &mut reply.body).unwrap();
        }
        reply.assert_items(&[201; 20]);
    }
}

#[tokio::test]
async fn batches_are_compressed_on_request() {
    for (toml, encoding) in [("", None), ("upstream_gzip = true", Some("gzip"))] {
        let rig = Rig::with(toml).await;
        rig.send(&documents("a", 50)).await.assert_items(&[201; 50]);
        assert_eq!(rig.batches()[0].header("content-encoding"), encoding);
        assert_eq!(rig.node.count("t"), 50);
    }
}

async fn before_canned(headers: &str, body: Vec<u8>, toml: &str) -> Proxy {
    let canned = Canned::start().await;
    canned.answer(headers, body);
    Serve::upstream(&canned.url)
        .config(&format!("{toml}\n[[index]]\npattern = '*'\nids = 'never'"))
        .start()
        .await
}

#[tokio::test]
async fn a_compressed_reply_from_the_cluster_reaches_the_client_plain() {
    let proxy =
        before_canned("content-encoding: gzip\r\n", gzip(CREATED), "upstream_gzip = true").await;
    let reply = sized([KIB]).send(proxy.addr).await;
    assert_eq!((reply.header("content-encoding"), &*reply.body), (None, CREATED));
}

#[tokio::test]
async fn header_names_are_in_the_clusters_own_case() {
    let headers = "X-elastic-product: Elasticsearch\r\ncontent-type: application/json\r\n";
    let proxy = before_canned(headers, CREATED.into(), "").await;
    for request in
        [documents("a", 1), Request::new("POST", "/t/_doc").json(&json!({})), Request::get("/")]
    {
        let reply = request.send(proxy.addr).await;
        for name in ["X-elastic-product", "content-type", "content-length"] {
            assert!(reply.headers.iter().any(|(it, _)| it == name), "no {name} in {reply:?}");
        }
    }
}
