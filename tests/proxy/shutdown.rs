//! However the proxy ends, what it acknowledged is stored.

use bulkweir_loadtest::node::Fault;

use crate::bodies::documents;
use crate::rig::{ONE_SLOT, RETRIED, Rig, rejection};
use crate::support::{Connection, Request, eventually};

async fn terminate(rig: &Rig) {
    rig.proxy.terminate();
    let readiness = async || Request::get("/readyz").send(rig.proxy.admin).await.status;
    eventually("the proxy is draining", async || readiness().await == 503).await;
}

#[tokio::test]
async fn sigterm_stops_intake_and_answers_what_was_accepted() {
    let mut rig = Rig::with(ONE_SLOT).await;
    let mut idle = Connection::open(rig.proxy.addr).await.unwrap();
    idle.send(&Request::get("/")).await.unwrap();
    let in_flight = rig.stall(Fault::HoldWrite, &documents("a", 2)).await;
    let waiting = rig.submit(&documents("b", 3)).await;

    terminate(&rig).await;
    assert!(idle.reply().await.is_err(), "an idle connection is closed");
    assert!(documents("late", 1).try_send(rig.proxy.addr).await.is_err());
    assert_eq!(Request::get("/healthz").send(rig.proxy.admin).await.status, 200);
    rig.node.release();

    in_flight.reply().await.assert_items(&[201; 2]);
    waiting.reply().await.assert_items(&[201; 3]);
    assert!(rig.proxy.exited().await.success());
    assert_eq!(rig.node.count("t"), 5);
}

#[tokio::test]
async fn retries_go_on_while_draining() {
    let mut rig = Rig::start().await;
    rig.node.set_fault_hook(|_| Some(rejection()));
    let held = rig.submit(&documents("a", 1)).await;
    terminate(&rig).await;
    let before = rig.proxy.metric(RETRIED).await;
    rig.proxy.until_metric(RETRIED, |retried| retried > before).await;
    rig.node.clear_faults();

    held.reply().await.assert_items(&[201]);
    assert!(rig.proxy.exited().await.success());
}

#[tokio::test]
async fn after_sigkill_only_what_is_stored_has_been_acknowledged() {
    let mut rig = Rig::with(ONE_SLOT).await;
    let acknowledged = rig.send(&documents("a", 2)).await;
    let in_flight = rig.stall(Fault::HoldWrite, &documents("b", 1)).await;
    let waiting = rig.submit(&documents("c", 1)).await;
    rig.proxy.kill();

    assert!(in_flight.outcome().await.is_err() && waiting.outcome().await.is_err());
    acknowledged.assert_items(&[201; 2]);
    assert!(acknowledged.item_ids().iter().all(|id| rig.node.document("t", id).is_some()));
}
