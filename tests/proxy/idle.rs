//! A connection that has been set aside as idle works as before.

use std::time::Duration;

use crate::bodies::{documents, sized};
use crate::rig::Rig;
use crate::support::Connection;

/// The proxy sets a connection aside after 5 s, and shows no state for that to wait on.
const PAST_IDLE: Duration = Duration::from_secs(6);

#[tokio::test]
async fn a_pause_loses_no_connection_no_part_of_a_head_and_no_part_of_a_reply() {
    let rig = Rig::start().await;
    let open = async || Connection::open(rig.proxy.addr).await.unwrap();
    let (mut idle, mut halting, mut slow_reader) = (open().await, open().await, open().await);
    let request = documents("a", 1);
    let wire = request.encode(rig.proxy.addr);
    idle.send(&request).await.unwrap().assert_items(&[201]);
    halting.write(&wire[..20]).await.unwrap();
    // A reply of 15 MB is more than the sockets hold.
    slow_reader.write(&sized(vec![1; 80_000]).encode(rig.proxy.addr)).await.unwrap();
    rig.proxy
        .until_metric(r#"bulkweir_requests_total{outcome="itemised"}"#, |count| count == 2.0)
        .await;

    tokio::time::sleep(PAST_IDLE).await;
    idle.send(&request).await.unwrap().assert_items(&[201]);
    halting.write(&wire[20..]).await.unwrap();
    halting.reply().await.unwrap().assert_items(&[201]);
    slow_reader.reply().await.unwrap().assert_items(&vec![201; 80_000]);
}
