//! SIGHUP.

use bulkweir_loadtest::node::Node;
use tempfile::TempDir;

use crate::bodies::documents;
use crate::certificates::replace;
use crate::rig::{Rig, elasticsearch};
use crate::support::{Connection, Serve};

#[tokio::test]
async fn new_rules_reach_open_connections_and_a_bad_file_keeps_the_old_ones() {
    let (node, folder) = (Node::start(elasticsearch()).unwrap(), TempDir::new().unwrap());
    let file = folder.path().join("bulkweir.toml");
    replace(&file, "");
    let proxy = Serve::upstream(&node.url()).env("BULKWEIR_CONFIG", &file).start().await;
    let rig = Rig { proxy, node };
    let mut open = Connection::open(rig.proxy.addr).await.unwrap();
    let mut sends_id_and_header = async || {
        let request = documents("a", 1).header("X-Noise", "1");
        open.send(&request).await.unwrap().assert_items(&[201]);
        let batch = rig.batches().pop().unwrap();
        (String::from_utf8_lossy(&batch.body).contains("_id"), batch.header("x-noise").is_some())
    };
    assert_eq!(sends_id_and_header().await, (true, true));

    replace(
        &file,
        "memory = '1GiB'\nharmless_header = 'x-noise'\n[[index]]\npattern = 't'\nids = 'never'",
    );
    rig.proxy.signal("HUP");
    rig.proxy.until_logged("reloaded the rules").await;
    rig.proxy.until_logged("need a restart: memory").await;
    assert_eq!(sends_id_and_header().await, (false, false));

    replace(&file, "[[index]]\npattern = 't'\nids = 'alwys'");
    rig.proxy.signal("HUP");
    rig.proxy.until_logged("keeping the old rules").await;
    assert!(rig.proxy.log().contains("line 3, `ids`"));
    assert_eq!(sends_id_and_header().await, (false, false));
}
