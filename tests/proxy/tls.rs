//! TLS on both sides. Certificates are always verified, and may be renewed under way.

use bulkweir_loadtest::node::Node;

use crate::bodies::{MIB, documents, sized};
use crate::certificates::{Authority, replace};
use crate::rig::{HOLDS, Rig, elasticsearch};
use crate::support::{Connection, Request, Serve};

const KEYS_APPLIED: &str = r#"bulkweir_reloads_total{what="keys",outcome="applied"}"#;
const KEYS_FAILED: &str = r#"bulkweir_reloads_total{what="keys",outcome="failed"}"#;

/// The node shows a certificate for `name` from `signer`, and the proxy's `ca_file` is `trusted`.
async fn rig(signer: &Authority, name: &str, trusted: &Authority) -> Rig {
    let node = Node::start(elasticsearch()).unwrap();
    let serve = Serve::upstream(&signer.sign(name).front(node.address(), None).await).config(HOLDS);
    Rig { proxy: serve.env("BULKWEIR_CA_FILE", &trusted.file).start().await, node }
}

async fn assert_refuses_certificate(rig: Rig) {
    for (request, status) in [(Request::get("/"), 502), (documents("a", 1).agent("hasty"), 429)] {
        let reply = rig.send(&request).await;
        assert_eq!(reply.status, status, "{reply:?}");
        assert!(reply.text().contains("certificate"), "{reply:?}");
    }
    assert!(rig.node.requests().is_empty());
}

#[tokio::test]
async fn a_certificate_from_the_ca_file_is_accepted() {
    let authority = Authority::new();
    let rig = rig(&authority, "127.0.0.1", &authority).await;
    assert!(rig.gives_ids(&documents("a", 2)).await);
    assert_eq!(rig.send(&Request::get("/t/_count")).await.json()["count"], 2);
}

#[tokio::test]
async fn a_certificate_from_another_authority_is_refused() {
    assert_refuses_certificate(rig(&Authority::new(), "127.0.0.1", &Authority::new()).await).await;
}

#[tokio::test]
async fn a_certificate_for_another_name_is_refused() {
    let authority = Authority::new();
    assert_refuses_certificate(rig(&authority, "other.example", &authority).await).await;
}

#[tokio::test]
async fn without_a_ca_file_the_systems_roots_decide() {
    let (signer, other) = (Authority::new(), Authority::new());
    let node = Node::start(elasticsearch()).unwrap();
    let url = signer.sign("127.0.0.1").front(node.address(), None).await;
    for (root, status) in [(&signer, 200), (&other, 502)] {
        let proxy = Serve::upstream(&url).env("SSL_CERT_FILE", &root.file).start().await;
        assert_eq!(Request::get("/").send(proxy.addr).await.status, status);
    }
}

#[tokio::test]
async fn the_proxys_certificate_is_shown_only_for_the_calls_that_are_lent_it() {
    let (authority, node) = (Authority::new(), Node::start(elasticsearch()).unwrap());
    // It takes no connection without a certificate, so a call that shows none gets a 502.
    let url = authority.sign("127.0.0.1").front(node.address(), Some(&authority)).await;
    let own = authority.sign("bulkweir");
    for (setting, statuses) in [
        ("", [401, 401, 502]),
        ("lend_credentials = true", [200, 502, 502]),
        ("upstream_cert_always = true", [401, 401, 200]),
    ] {
        let toml = format!("{}ca_file = {:?}\n{setting}", own.settings("upstream"), authority.file);
        let proxy = Serve::upstream(&url).config(&toml).start().await;
        let headers = [("X-Nothing", "1"), ("Cookie", "a=b"), ("Authorization", "Bearer mine")];
        for ((name, value), status) in headers.into_iter().zip(statuses) {
            let reply = Request::get("/").header(name, value).send(proxy.addr).await;
            assert_eq!(reply.status, status, "{setting}, {name}");
            let reply = documents("a", 1).header(name, value).send(proxy.addr).await;
            assert_eq!(reply.status == 200 && reply.json()["errors"] == false, status == 200);
        }
    }
}

#[tokio::test]
async fn the_listener_serves_https_and_tells_a_plain_client_so() {
    let authority = Authority::new();
    let leaf = authority.sign("127.0.0.1");
    // As Notepad saves it.
    let text = std::fs::read_to_string(&leaf.cert).unwrap();
    replace(&leaf.cert, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    let rig = Rig::with(&leaf.settings("tls")).await;
    let mut secured = Connection::open(authority.tunnel(rig.proxy.addr, None).await).await.unwrap();
    secured.send(&sized([2 * MIB, 10])).await.unwrap().assert_items(&[201, 201]);
    assert_eq!(secured.send(&Request::get("/t/_count")).await.unwrap().json()["count"], 2);

    let reply = rig.send(&documents("plain", 1)).await;
    assert_eq!((reply.status, reply.text().contains("HTTPS")), (400, true), "{reply:?}");
    assert_eq!(rig.node.count("t"), 2);
}

#[tokio::test]
async fn with_a_client_ca_only_its_clients_are_served() {
    let (authority, other) = (Authority::new(), Authority::new());
    let leaf = authority.sign("127.0.0.1");
    let rig =
        Rig::with(&format!("{}tls_client_ca_file = {:?}", leaf.settings("tls"), authority.file))
            .await;
    for (own, is_served) in
        [(None, false), (Some(other.sign("a")), false), (Some(authority.sign("a")), true)]
    {
        let tunnel = authority.tunnel(rig.proxy.addr, own.as_ref()).await;
        assert_eq!(documents("a", 1).try_send(tunnel).await.is_ok(), is_served);
    }
    assert_eq!(rig.node.count("t"), 1);
}

#[tokio::test]
async fn a_renewed_certificate_is_served_once_its_key_has_come_too() {
    let (old, new) = (Authority::new(), Authority::new());
    let (leaf, renewed) = (old.sign("127.0.0.1"), new.sign("127.0.0.1"));
    let rig = Rig::with(&leaf.settings("tls")).await;
    let (by_old, by_new) =
        (old.tunnel(rig.proxy.addr, None).await, new.tunnel(rig.proxy.addr, None).await);
    let mut open = Connection::open(by_old).await.unwrap();
    let works = async |tunnel| Request::get("/").try_send(tunnel).await.is_ok();

    replace(&leaf.cert, std::fs::read(&renewed.cert).unwrap());
    rig.proxy.until_metric(KEYS_FAILED, |failed| failed > 0.0).await;
    assert_eq!((works(by_old).await, works(by_new).await), (true, false));
    rig.proxy.until_logged("not the key of the first certificate").await;

    replace(&leaf.key, std::fs::read(&renewed.key).unwrap());
    rig.proxy.until_metric(KEYS_APPLIED, |applied| applied > 0.0).await;
    assert_eq!((works(by_old).await, works(by_new).await), (false, true));
    open.send(&documents("a", 1)).await.unwrap().assert_items(&[201]);
}

#[tokio::test]
async fn a_renewed_ca_file_is_used_for_the_cluster() {
    let (signer, stale) = (Authority::new(), Authority::new());
    let rig = rig(&signer, "127.0.0.1", &stale).await;
    assert_eq!(rig.send(&Request::get("/")).await.status, 502);
    replace(&stale.file, std::fs::read(&signer.file).unwrap());
    rig.proxy.until_metric(KEYS_APPLIED, |applied| applied > 0.0).await;
    assert_eq!(rig.send(&Request::get("/")).await.status, 200);
}
