//! Each state of the diagnosis, from the trouble that it stands for.

use bulkweir_loadtest::node::{Fault, IndexState, Node, Settings};

use crate::bodies::{MIB, documents, sized};
use crate::rig::{HOLDS, Pending, Rig, elasticsearch, rejection};
use crate::support::{Request, Serve, eventually};

fn by(client: &str, count: usize) -> Request {
    documents(client, count).header("X-Bulkweir-Client", client)
}

/// Waits for a diagnosis in this state whose sentence has `words`.
async fn until(rig: &Rig, state: &str, slow_down: bool, words: &str) {
    let page = Request::get("/status?filter_path=diagnosis");
    eventually(&format!("it is {state}, with {words:?}"), async || {
        let status = page.send(rig.proxy.admin).await.json();
        assert_eq!(status.as_object().unwrap().len(), 1);
        let it = &status["diagnosis"];
        it["state"] == state
            && it["slow_down"] == slow_down
            && it["text"].as_str().unwrap().contains(words)
    })
    .await;
}

#[tokio::test]
async fn healthy_names_the_top_client_and_slow_is_not_overloaded() {
    let rig = Rig::start().await;
    until(&rig, "healthy", false, "no client is active").await;
    for request in [by("small", 1), by("large", 50), by("small", 1)] {
        rig.send(&request).await;
    }
    until(&rig, "healthy", false, "top client is \"large\"").await;
    let _held = rig.stall(Fault::HoldWrite, &by("small", 1)).await;
    until(&rig, "slow", true, "latency and not overload").await;
}

#[tokio::test]
async fn rejections_are_overload() {
    let rig = Rig::start().await;
    rig.node.set_fault_hook(|_| Some(rejection()));
    let _held = rig.submit(&by("a", 1)).await;
    until(&rig, "overloaded", true, "top client is \"a\"").await;
    assert_eq!(rig.proxy.metric(r#"bulkweir_diagnosis{state="overloaded"}"#).await, 1.0);
}

#[tokio::test]
async fn a_blocked_index_is_named_and_is_not_overload() {
    let rig = Rig::with(HOLDS).await;
    rig.send(&by("a", 1)).await;
    rig.node.set_index_state("t", IndexState::Blocked);
    let _held = rig.submit(&by("a", 1)).await;
    until(&rig, "blocked", false, "index \"t\"").await;
}

#[tokio::test]
async fn an_outage_ends_without_any_client_calling() {
    let mut rig = Rig::with(HOLDS).await;
    rig.node.stop().await;
    rig.send(&by("a", 1).agent("hasty")).await;
    until(&rig, "unreachable", true, "does not answer").await;
    rig.node.resume().unwrap();
    until(&rig, "healthy", false, "").await;
}

#[tokio::test]
async fn the_proxys_own_cap_and_budget_are_named() {
    let rig =
        Rig::with(&format!("memory = '16MiB'\n{HOLDS}\n[[share]]\nclient = 'capped'\nrate = 1"))
            .await;
    rig.send(&by("capped", 1000)).await;
    let _capped = rig.submit(&by("capped", 1)).await;
    until(&rig, "held", false, "a `rate`").await;
    let _held = rig.stall(Fault::HoldWrite, &sized([9 * MIB])).await;
    let _waiting = Pending::send(&sized([9 * MIB]), rig.proxy.addr);
    until(&rig, "held", true, "`memory` budget").await;
}

async fn polling(settings: Settings) -> Rig {
    let node = Node::start(settings).unwrap();
    Rig {
        proxy: Serve::upstream(&node.url()).env("BULKWEIR_POLL_INTERVAL", "50ms").start().await,
        node,
    }
}

#[tokio::test]
async fn somebody_elses_deep_queue_is_slow() {
    let foreign_cost = std::time::Duration::from_millis(20);
    let rig = polling(Settings { foreign_queue: 500, foreign_cost, ..elasticsearch() }).await;
    // The simulated node fills its queue when a write comes.
    let _held = Pending::send(&documents("a", 1), rig.proxy.addr);
    until(&rig, "slow", true, "the write queue of").await;
}

#[tokio::test]
async fn without_the_privilege_polling_says_so_once_and_stops() {
    let rig = polling(Settings { security: true, ..elasticsearch() }).await;
    let has_sampled = async || rig.proxy.status().await["history"]["limit"][1].is_number();
    eventually("two samples have been taken", has_sampled).await;
    assert_eq!(rig.proxy.status().await["cluster"]["polling"], "forbidden");
    assert_eq!((rig.proxy.log().matches("not polled").count(), rig.node.requests().len()), (1, 2));
    until(&rig, "healthy", false, "").await;
}
