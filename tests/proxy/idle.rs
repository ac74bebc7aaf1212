//! A connection that has been parked as idle works as before.

use crate::bodies::{documents, sized};
use crate::rig::Rig;
use crate::support::{Connection, eventually};

#[tokio::test]
async fn a_pause_loses_no_connection_no_part_of_a_head_and_no_part_of_a_reply() {
    let rig = Rig::with("log = 'debug'").await;
    let open = async || Connection::open(rig.proxy.addr).await.unwrap();
    let (mut idle, mut halting, mut slow_reader) = (open().await, open().await, open().await);
    // A reply of 15 MB is more than the sockets hold.
    slow_reader.write(&sized(vec![1; 80_000]).encode(rig.proxy.addr)).await.unwrap();
    rig.proxy.until_metric("bulkweir_request_duration_seconds_count", |count| count == 1.0).await;

    // These two pause later than the slow reader, so it has paused long enough once they are parked.
    let request = documents("a", 1);
    let wire = request.encode(rig.proxy.addr);
    idle.send(&request).await.unwrap().assert_items(&[201]);
    halting.write(&wire[..20]).await.unwrap();
    let are_parked = async || rig.proxy.log().matches("parked an idle connection").count() >= 2;
    eventually("both are parked", are_parked).await;
    idle.send(&request).await.unwrap().assert_items(&[201]);
    halting.write(&wire[20..]).await.unwrap();
    halting.reply().await.unwrap().assert_items(&[201]);
    slow_reader.reply().await.unwrap().assert_items(&vec![201; 80_000]);
}
