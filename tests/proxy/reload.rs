//! SIGHUP.

use bulkweir_loadtest::node::Node;
use tempfile::TempDir;

use crate::bodies::documents;
use crate::certificates::replace;
use crate::rig::{HOLDS, Rig, elasticsearch};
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

#[tokio::test]
async fn a_cap_keeps_its_own_debt_across_a_reload_and_pays_it_at_its_new_rate() {
    let (node, folder) = (Node::start(elasticsearch()).unwrap(), TempDir::new().unwrap());
    let file = folder.path().join("bulkweir.toml");
    let cap = |client: &str, rate: u32| format!("[[share]]\nclient = '{client}'\nrate = {rate}\n");
    replace(&file, format!("{HOLDS}{}", cap("old", 1)));
    let proxy = Serve::upstream(&node.url()).env("BULKWEIR_CONFIG", &file).start().await;
    let rig = Rig { proxy, node };
    let by = |client, count| documents("a", count).header("X-Bulkweir-Client", client);
    let reload = async |rules: String| {
        let before = rig.proxy.metric("bulkweir_reloads_total").await;
        replace(&file, format!("{HOLDS}{rules}"));
        rig.proxy.signal("HUP");
        rig.proxy.until_metric("bulkweir_reloads_total", |count| count > before).await;
    };
    // Each of these debts takes longer to pay than any test may wait.
    rig.send(&by("old", 1000)).await.assert_items(&[201; 1000]);
    let old = rig.submit(&by("old", 1)).await;

    reload(cap("new", 1) + &cap("old", 1)).await;
    rig.send(&by("new", 1000)).await.assert_items(&[201; 1000]);
    let new = rig.submit(&by("new", 1)).await;
    assert!(!old.is_answered());

    reload(cap("new", 1) + &cap("old", 10_000)).await;
    old.reply().await.assert_items(&[201]);
    assert!(!new.is_answered());

    reload(String::new()).await;
    new.reply().await.assert_items(&[201]);
}
