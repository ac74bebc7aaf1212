//! The accounts agree, to the action, with what clients were told and what the node saw.

use std::collections::BTreeMap;

use bulkweir_loadtest::node::{Fault, Flavour, read_bulk};
use serde_json::{Value, json};

use crate::bodies::{bulk, create_in, documents, index, unmappable};
use crate::rig::{ONE_SLOT, Rig, rejected_items, rejection};
use crate::support::{Request, eventually};

const ENDS: [&str; 7] =
    ["created", "updated", "noop", "deleted", "not_found", "failed", "abandoned"];

fn named(request: Request, client: &str) -> Request {
    request.header("X-Bulkweir-Client", client)
}

async fn accounts(rig: &Rig) -> Vec<Value> {
    rig.proxy.status().await["accounts"].as_array().unwrap().clone()
}

fn total(account: &Value, count: &str) -> u64 {
    account["totals"][count].as_u64().unwrap_or(0)
}

/// Up to six actions of any kind, on two series of daily indices.
fn mixed_bulk(rng: &mut fastrand::Rng) -> Request {
    let action = |rng: &mut fastrand::Rng| {
        let index = format!("{}-2027.01.0{}", ["logs", "pages"][rng.usize(..2)], rng.u8(1..3));
        let own = json!({"_index": index, "_id": rng.u8(..6).to_string()});
        match rng.u8(..6) {
            0 => vec![json!({"index": {"_index": index}}), json!({"n": 1})],
            1 => vec![json!({"index": {"_index": index}}), unmappable()[1].clone()],
            2 => vec![json!({"index": own}), json!({"n": 1})],
            3 => vec![json!({"create": own}), json!({"n": 1})],
            4 => vec![json!({"update": own}), json!({"doc": {"n": rng.u8(1..3)}})],
            _ => vec![json!({"delete": own})],
        }
    };
    bulk((0..rng.u8(1..=6)).flat_map(|_| action(rng)).collect::<Vec<_>>())
}

#[tokio::test]
async fn the_counts_add_up_through_rejections_and_lost_replies() {
    let rig = Rig::start().await;
    let mut faults = fastrand::Rng::with_seed(1);
    rig.node.set_fault_hook(move |_| match faults.u8(..10) {
        0 => Some(rejection()),
        1 => Some(rejected_items([0, 2])),
        2 => Some(Fault::Close),
        _ => None,
    });
    let clients = ["a", "b", "c"].map(|client| {
        let (address, mut rng) =
            (rig.proxy.addr, fastrand::Rng::with_seed(client.as_bytes()[0].into()));
        tokio::spawn(async move {
            let mut told = Vec::new();
            for _ in 0..100 {
                told.extend(named(mixed_bulk(&mut rng), client).send(address).await.items());
            }
            (client, told)
        })
    });
    let mut told = BTreeMap::new();
    for client in clients {
        let (client, items) = client.await.unwrap();
        for item in items {
            let series = item["_index"].as_str().unwrap().split('-').next().unwrap().to_owned();
            let end = item["error"]["type"].as_str().or(item["result"].as_str()).unwrap();
            *told.entry((client.to_owned(), format!("{series}-*"), end.to_owned())).or_insert(0) +=
                1;
        }
    }
    for end in ENDS[..5]
        .iter()
        .chain(&["bulkweir_unknown_outcome_exception", "version_conflict_engine_exception"])
    {
        assert!(told.keys().any(|key| key.2 == *end), "no action ended as {end}");
    }

    let (accounts, mut counted) = (accounts(&rig).await, BTreeMap::new());
    for account in &accounts {
        let errors = account["errors"].as_object().unwrap().iter();
        let errors: Vec<_> =
            errors.map(|(kind, count)| (&**kind, count.as_u64().unwrap())).collect();
        assert_eq!(errors.iter().map(|it| it.1).sum::<u64>(), total(account, "failed"));
        assert_eq!(
            ENDS.map(|end| total(account, end)).iter().sum::<u64>(),
            total(account, "requested")
        );
        for (end, count) in ENDS[..5].iter().map(|end| (*end, total(account, end))).chain(errors) {
            let [client, index] =
                ["client", "index"].map(|key| account[key].as_str().unwrap().to_owned());
            counted.extend((count > 0).then(|| ((client, index, end.to_owned()), count)));
        }
    }
    assert_eq!(counted, told);
    let sum = |count| accounts.iter().map(|account| total(account, count)).sum::<u64>();
    let actions = |bulk| read_bulk(bulk, Flavour::Elasticsearch).unwrap().len() as u64;
    assert_eq!(sum("offered"), rig.node.bulks().iter().map(actions).sum::<u64>());
    assert!(sum("offered") > sum("requested") && sum("rejected") > 0);
    for (metric, count) in
        [("requested", "requested"), ("completed", "requested"), ("offered", "offered")]
    {
        assert_eq!(
            rig.proxy.metric(&format!("bulkweir_{metric}_actions_total")).await,
            sum(count) as f64
        );
    }
}

#[tokio::test]
async fn waits_are_told_apart_and_a_client_that_leaves_is_accounted_for() {
    let rig = Rig::with(ONE_SLOT).await;
    let held = rig.stall(Fault::HoldReply, &named(documents("a", 1), "in-cluster")).await;
    let waiting = rig.submit(&named(documents("b", 2), "in-proxy")).await;
    rig.leave(rig.submit(&named(documents("c", 3), "gone")).await).await;
    let of = async |client: &str| {
        accounts(&rig).await.into_iter().find(|it| it["client"] == client).unwrap()
    };
    let has_waited = async || of("in-proxy").await["oldest_wait_seconds"].as_f64() > Some(0.2);
    eventually("the second client has waited", has_waited).await;
    assert_eq!(
        (&of("in-proxy").await["open"], &of("in-cluster").await["oldest_wait_seconds"]),
        (&json!(2), &json!(0.0))
    );
    rig.node.release();
    for pending in [held, waiting] {
        pending.reply().await;
    }
    for (client, place) in [("in-cluster", "cluster_seconds"), ("in-proxy", "proxy_seconds")] {
        assert!(of(client).await["totals"][place].as_f64() > Some(0.2), "{}", of(client).await);
    }
    let gone = of("gone").await;
    assert_eq!(["requested", "offered", "abandoned"].map(|count| total(&gone, count)), [3, 0, 3]);
}

#[tokio::test]
async fn single_document_calls_and_whole_refusals_are_counted_by_result() {
    let rig = Rig::start().await;
    let update = Request::new("POST", "/t/_update/1").json(&json!({"doc": {"n": 1}}));
    for request in [bulk(index("1", json!({"n": 1}))), update, Request::new("DELETE", "/t/_doc/2")]
    {
        rig.send(&request).await;
    }
    rig.node.push_fault(Fault::error(401, "security_exception", "who are you"));
    rig.send(&documents("a", 4)).await;
    let account = &accounts(&rig).await[0];
    assert_eq!(ENDS.map(|end| total(account, end)), [1, 0, 1, 0, 1, 4, 0]);
    assert_eq!(account["errors"], json!({"security_exception": 4}));
}

#[tokio::test]
async fn names_stay_text_in_labels_and_one_client_cannot_fill_the_table() {
    let rig = Rig::start().await;
    for n in 0..40 {
        rig.send(&named(create_in(&format!("i{n}")), "many")).await;
    }
    for client in [r#"a"} 1"#, r#"a\"} 1"#] {
        rig.send(&named(create_in("t"), client)).await;
    }
    let requested = async |labels| {
        rig.proxy.metric(&format!("bulkweir_requested_actions_total{{{labels}}}")).await
    };
    assert_eq!(requested(r#"client="many",index="(other names)""#).await, 8.0);
    assert_eq!(requested(r#"client="a\"} 1",index="t""#).await, 1.0);
    assert_eq!(requested(r#"client="a\\\"} 1",index="t""#).await, 1.0);
}
