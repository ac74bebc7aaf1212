//! What was acknowledged outlasts the process, and damage costs only what it hits.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use bulkweir_loadtest::node::{Fault, MAPPING_ERROR_MARK, Node, Settings};
use http::Method;
use serde_json::{Value, json};

use super::{ALWAYS, Spooling, is_spooled, serve};
use crate::bodies::{bulk, create_in, documents, index};
use crate::rig::{elasticsearch, rejected_items, rejection};
use crate::support::{Connection, Gateway, eventually};

const HOT_DOCUMENTS: u64 = 3;

/// A new value for a hot document in `t`. For `log`, a new document and now and then one that is refused.
fn numbered(n: u64) -> crate::support::Request {
    let mut lines = vec![json!({"index": {"_index": "log"}}), json!({"n": n})];
    lines.extend(index(&format!("hot-{}", n % HOT_DOCUMENTS), json!({"version": n})));
    if n.is_multiple_of(10) {
        lines.extend([json!({"index": {"_index": "log"}}), json!({MAPPING_ERROR_MARK: n})]);
    }
    bulk(lines)
}

#[tokio::test(flavor = "multi_thread")]
async fn after_200_kills_every_acknowledged_action_is_stored_once_in_order_or_is_a_letter() {
    let mut rig = Spooling::on(Settings { log_requests: false, ..elasticsearch() }, ALWAYS).await;
    let (mut rng, mut faults) = (fastrand::Rng::with_seed(1), fastrand::Rng::with_seed(2));
    rig.node.set_fault_hook(move |_| match faults.u8(..12) {
        0 => Some(rejection()),
        1 => Some(rejected_items([0, 1])),
        2 => Some(Fault::Close),
        _ => None,
    });
    let (mut next, mut acknowledged) = (0, Vec::new());
    for kill in 0..200 {
        // A new process delivers writes with their clients' ids only after 2 s.
        if kill % 50 == 49 {
            rig.until_delivered().await;
        }
        let mut connection = Connection::open(rig.proxy.addr).await.unwrap();
        let writer = tokio::spawn(async move {
            let mut n = next;
            while let Ok(reply) = connection.send(&numbered(n)).await {
                assert!(is_spooled(&reply), "{reply:?}");
                n += 1;
            }
            n
        });
        // Or on a busy machine each life could end before its first answer.
        if kill % 2 == 0 {
            rig.proxy
                .until_metric(r#"bulkweir_requests_total{outcome="spooled"}"#, |count| count >= 4.0)
                .await;
        }
        tokio::time::sleep(Duration::from_micros(rng.u64(..40_000))).await;
        rig.crash().await;
        let cut_off = writer.await.unwrap();
        acknowledged.extend(next..cut_off);
        next = cut_off + 1;
    }
    let stored_early = rig.node.count("log");
    rig.node.clear_faults();
    rig.until_delivered().await;
    assert!(acknowledged.len() > 200 && stored_early > 0, "the kills met no work");

    let count = |sources: Vec<Value>, key: &str| {
        let mut copies: BTreeMap<u64, usize> = BTreeMap::new();
        sources
            .iter()
            .filter_map(|it| it[key].as_u64())
            .for_each(|n| *copies.entry(n).or_default() += 1);
        assert!(copies.values().all(|copies| *copies == 1), "{key}: {copies:?}");
        copies
    };
    let stored =
        rig.node.documents("log").into_iter().map(|it| serde_json::from_slice(&it.source).unwrap());
    let stored = count(stored.collect(), "n");
    let refused = count(
        rig.letters(&[]).await.iter().map(|it| it["source"].clone()).collect(),
        MAPPING_ERROR_MARK,
    );
    for &n in &acknowledged {
        assert!(
            stored.contains_key(&n) && refused.contains_key(&n) == n.is_multiple_of(10),
            "{n} is lost"
        );
    }
    for hot in 0..HOT_DOCUMENTS {
        let last = acknowledged.iter().rfind(|n| *n % HOT_DOCUMENTS == hot).copied();
        // A later value is one whose answer was cut off.
        let version = rig.source_of(&format!("hot-{hot}")).unwrap()["version"].as_u64();
        assert!(version >= last, "hot-{hot} is {version:?}, and was acknowledged as {last:?}");
    }
}

#[tokio::test]
async fn a_delivery_that_a_crash_has_cut_off_makes_no_copy_behind_a_rollover() {
    let mut rig = Spooling::with(ALWAYS).await;
    rig.put("/r-000001", json!({"aliases": {"alias": {"is_write_index": true}}}));
    rig.node.set_fault_hook(|view| (!view.actions.is_empty()).then_some(Fault::HoldReply));
    rig.spool(&create_in("alias")).await;
    eventually("it is stored", async || rig.node.count("alias") == 1).await;
    rig.rig.proxy.kill();
    rig.node.clear_faults();
    rig.node.release();
    rig.set_up(Method::POST, "/alias/_rollover", json!({}));
    rig.crash().await;
    rig.until_delivered().await;
    assert_eq!(rig.node.count("alias"), 1);
}

#[tokio::test]
async fn documents_that_were_spooled_before_any_look_up_still_get_ids() {
    let (node, directory) = (Node::start(elasticsearch()).unwrap(), tempfile::tempdir().unwrap());
    let gateway = Gateway::start(&node.url());
    gateway.fail_calls(Some(|_| true));
    let proxy = serve(&gateway.url(), directory.path(), ALWAYS).start().await;
    let reply = documents("a", 2).send(proxy.addr).await;
    assert!(is_spooled(&reply) && reply.item_ids() == ["", ""], "{reply:?}");
    assert_eq!(reply.header("X-Elastic-Product"), Some("Elasticsearch"));
    drop(proxy);

    node.push_fault(Fault::Close);
    let proxy = serve(&node.url(), directory.path(), ALWAYS).start().await;
    proxy.until_metric(super::DEPTH, |actions| actions == 0.0).await;
    assert_eq!((node.count("t"), node.bulks().len()), (2, 2));
}

#[tokio::test]
async fn a_damaged_record_is_reported_and_costs_only_itself() {
    let mut rig = Spooling::with(ALWAYS).await;
    rig.begin_outage();
    for tag in ["before", "victim", "after"] {
        rig.spool(&documents(tag, 2)).await;
    }
    rig.rig.proxy.kill();
    let segment =
        rig.files("spool").into_iter().find(|it| it.to_string_lossy().ends_with("-0")).unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    let at = bytes.windows(6).position(|it| it == b"victim").unwrap();
    bytes[at] = b'V';
    fs::write(&segment, bytes).unwrap();

    rig.node.clear_faults();
    rig.crash().await;
    rig.proxy.until_logged("the spool is damaged").await;
    rig.until_delivered().await;
    assert_eq!(
        (rig.node.count("t"), rig.proxy.metric("bulkweir_spool_damaged_total").await),
        (4, 1.0)
    );
    let letters = rig.letters(&["--error", "*damaged*", "--index", "t"]).await;
    assert!(
        letters.len() == 1 && letters[0]["source_text"].to_string().contains("Victim"),
        "{letters:?}"
    );
    let (code, output) = rig.dead_letters(&["replay"]).await;
    assert!(code == 1 && output.contains("damaged record"), "{output}");
}

/// The files were written by the first release that had a spool, and must never be made anew.
#[tokio::test]
async fn the_files_of_the_first_format_are_delivered_and_listed() {
    let mut rig = Spooling::with("").await;
    rig.rig.proxy.kill();
    for file in
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats/spool-1").read_dir().unwrap()
    {
        let file = file.unwrap();
        fs::copy(file.path(), rig.directory.path().join(file.file_name())).unwrap();
    }
    rig.crash().await;
    rig.until_delivered().await;
    let mut stored: Vec<_> =
        rig.node.documents("t").into_iter().map(|it| (it.id, it.source)).collect();
    stored.sort();
    assert_eq!(
        stored,
        [
            ("aLiUBnGB-qwZ7SAAAAAA".into(), r#"{"n":2}"#.into()),
            ("own".to_owned(), r#"{"n":3,"text":"é"}"#.into())
        ]
    );
    let letters = rig.letters(&[]).await;
    assert_eq!(letters.len(), 1);
    assert_eq!(
        (&letters[0]["client"], &letters[0]["source"]),
        (&json!("crawler"), &json!({MAPPING_ERROR_MARK: 1}))
    );
}

#[tokio::test]
async fn an_attempt_of_the_process_before_does_not_land_on_a_later_write() {
    let mut rig = Spooling::with(ALWAYS).await;
    let mut is_first = true;
    rig.node.set_fault_hook(move |_| std::mem::take(&mut is_first).then_some(Fault::HoldWrite));
    rig.spool(&bulk(index("d", json!({"version": 1})))).await;
    rig.node.until(|model| model.stats().held > 0).await.unwrap();
    rig.spool(&bulk(index("d", json!({"version": 2})))).await;
    rig.crash().await;
    tokio::time::sleep(Duration::from_millis(200)).await;
    rig.node.release();
    rig.until_delivered().await;
    assert_eq!(rig.source_of("d"), Some(json!({"version": 2})));
}
