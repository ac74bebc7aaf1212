//! Bulk requests that the proxy may not merge or change.

use bulkweir_loadtest::node::Fault;
use serde_json::json;

use crate::bodies::{bulk, documents};
use crate::rig::{ONE_SLOT, Rig, assert_unknown, rejection};
use crate::support::Request;

fn signed() -> Request {
    (documents("signed", 1).gzipped().query("timeout=1m&pretty"))
        .header("Authorization", "AWS4-HMAC-SHA256 Credential=test, Signature=0")
        .header("X-Amz-Date", "20270101T000000Z")
        .header("Host", "signed.example")
}

#[tokio::test]
async fn what_is_not_safe_to_merge_arrives_alone_and_as_it_was_sent() {
    let plain = || documents("a", 1);
    let wants_source = [json!({"update": {"_id": "a", "_source": true}}), json!({"doc": {}})];
    let smile = plain().header("Content-Type", "application/smile").body(b":)\n\x05\xFA\xFB\xFF");
    for request in [
        signed(),
        smile,
        plain().query("unknown=1"),
        plain().query("format=yaml"),
        plain().query("_source=true"),
        plain().query("refresh=wait_for"),
        bulk(wants_source),
    ] {
        let rig = Rig::with(ONE_SLOT).await;
        let ahead = rig.stall(Fault::HoldReply, &plain()).await;
        let twins = [rig.submit(&request).await, rig.submit(&request).await];
        rig.node.release();
        ahead.reply().await;
        let mut statuses = Vec::new();
        for twin in twins {
            statuses.push(twin.reply().await.status);
        }

        let batches = rig.batches();
        assert_eq!(batches.len(), 3, "{request:?}");
        for batch in &batches[1..] {
            assert_eq!((&batch.target, &*batch.body), (&request.target, &*request.body));
            for (name, value) in &request.headers {
                assert_eq!(batch.header(name), Some(&**value), "{request:?}");
            }
        }
        assert_eq!(statuses, [rig.direct(&request).await.status; 2], "{request:?}");
    }
}

#[tokio::test]
async fn a_wait_for_a_refresh_takes_no_slot() {
    let rig = Rig::with(ONE_SLOT).await;
    let ordinary = rig.stall(Fault::HoldReply, &documents("a", 1)).await;
    let request = documents("b", 1).query("refresh=wait_for");
    let waiting = [rig.stall(Fault::HoldReply, &request).await, rig.submit(&request).await];
    // A request that had to wait for a slot would still be in the queue.
    assert_eq!(rig.proxy.metric("bulkweir_batches_total").await, 3.0);

    rig.node.release();
    for pending in waiting.into_iter().chain([ordinary]) {
        pending.reply().await.assert_items(&[201]);
    }
}

#[tokio::test]
async fn an_untouched_request_is_retried_only_if_nothing_was_written() {
    let rig = Rig::start().await;
    rig.node.push_fault(rejection());
    rig.send(&signed()).await.assert_items(&[201]);

    rig.node.push_fault(Fault::Close);
    assert_unknown(&rig.send(&signed()).await.json());
    assert_eq!((rig.node.count("t"), rig.batches().len()), (2, 3));
}
