//! The proxy's own credentials: for look-ups, and lent only where that is asked for and safe.

use bulkweir_loadtest::node::{Node, Role, Settings};
use serde_json::json;
use tempfile::TempDir;

use crate::bodies::{create_in, documents};
use crate::certificates::replace;
use crate::rig::{Rig, elasticsearch};
use crate::support::{Request, Serve};

fn secured() -> Node {
    Node::start(Settings { security: true, ..elasticsearch() }).unwrap()
}

async fn as_admin(flags: &[&str]) -> Rig {
    let node = secured();
    let serve = Serve::upstream(&node.url()).args(["--username", "admin", "--log", "debug"]);
    Rig { proxy: serve.args(flags).env("BULKWEIR_PASSWORD", "simulated").start().await, node }
}

#[tokio::test]
async fn look_ups_use_the_proxys_and_writes_the_clients() {
    let rig = as_admin(&[]).await;
    let filebeat = Role::Filebeat.authorization();
    assert!(rig.gives_ids(&create_in("t").header("Authorization", &filebeat)).await);
    let requests = rig.node.requests();
    assert!(requests.len() > 1);
    for request in requests {
        let role = if request.is_bulk() { Role::Filebeat } else { Role::Admin };
        assert_eq!(request.header("authorization"), Some(&*role.authorization()));
    }
    for anonymous in [documents("a", 1), Request::get("/t/_count")] {
        assert_eq!(rig.send(&anonymous).await.status, 401);
    }
}

#[tokio::test]
async fn a_forbidden_write_shows_nothing_of_what_the_look_up_found() {
    let rig = as_admin(&[]).await;
    rig.put("/routed", json!({"mappings": {"_routing": {"required": true}}}));
    rig.put("/plain", json!({}));
    let mut items = Vec::new();
    for name in ["routed", "plain", "absent"] {
        let body = "{\"index\":{\"routing\":\"r\"}}\n{}\n";
        let write = Request::bulk(format!("/{name}/_bulk"), body);
        let reply = rig.send(&write.header("Authorization", &Role::Filebeat.authorization())).await;
        reply.assert_items(&[403]);
        items.push(reply.items()[0].to_string().replace(name, "NAME"));
    }
    assert_eq!([&items[1], &items[2]], [&items[0]; 2]);
}

#[tokio::test]
async fn they_are_lent_only_to_programs_that_send_none() {
    let rig = as_admin(&["--lend-credentials"]).await;
    for request in [documents("a", 1), Request::get("/t/_count")] {
        assert_eq!(rig.send(&request).await.status, 200);
        for host in ["localhost:9201", "[::1]:9201"] {
            assert_eq!(rig.send(&request.clone().header("Host", host)).await.status, 200);
        }
        for (name, value) in [
            ("Authorization", "Basic d3Jvbmc6d3Jvbmc="),
            ("Cookie", "session=1"),
            ("Host", "page.example:9201"),
            ("Origin", "https://page.example"),
            ("Referer", "https://page.example/"),
        ] {
            assert_eq!(rig.send(&request.clone().header(name, value)).await.status, 401, "{name}");
        }
    }
    let encoded = Role::Admin.authorization().replace("Basic ", "");
    let mut shown = rig.proxy.log();
    for page in ["/status", "/metrics"] {
        shown += &Request::get(page).send(rig.proxy.admin).await.text();
    }
    assert!(!shown.contains("simulated") && !shown.contains(&encoded), "{shown}");
}

#[tokio::test]
async fn lending_is_refused_where_anyone_could_borrow() {
    for (toml, words) in [
        ("listen = '0.0.0.0:9201'\nlend_credentials = true\napi_key_file = 'k'", "on loopback"),
        (
            "listen = '0.0.0.0:9201'\nupstream_cert_file = 'c'\nupstream_key_file = 'k'",
            "on loopback",
        ),
        ("lend_credentials = true", "something to lend"),
        ("username = 'a'", "`password_file` or BULKWEIR_PASSWORD"),
        ("username = 'a:hunter2'", "without a colon"),
        ("tls_cert_file = 'c'", "`tls_key_file` too"),
        ("tls_client_ca_file = 'c'", "`tls_cert_file`"),
    ] {
        let (code, text) = Serve::check().config(toml).output().await;
        assert!(code == 2 && text.contains(words) && !text.contains("hunter2"), "{toml}: {text}");
    }
}

#[tokio::test]
async fn an_api_key_is_read_in_either_form_and_again_when_it_changes() {
    let (node, folder) = (secured(), TempDir::new().unwrap());
    let file = folder.path().join("key");
    replace(&file, "\u{feff}logstash_key:simulated\r\n");
    let serve = Serve::upstream(&node.url()).env("BULKWEIR_API_KEY_FILE", &file);
    let proxy = serve.env("BULKWEIR_LEND_CREDENTIALS", "true").start().await;
    assert_eq!(Request::get("/").send(proxy.addr).await.status, 200);

    let encoded = Role::LogstashApiKey.authorization().replace("ApiKey ", "");
    for (reloads, key, status) in [(1.0, "revoked", 401), (2.0, &encoded, 200)] {
        replace(&file, key);
        proxy.until_metric("bulkweir_reloads_total", |count| count == reloads).await;
        assert_eq!(Request::get("/").send(proxy.addr).await.status, status);
    }
}
