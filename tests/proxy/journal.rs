//! With a data directory, ids outlast the process. No trouble with that directory stops a write.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bulkweir_loadtest::node::{Fault, Keep, Node, Role, Settings};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use crate::bodies::{create_in, documents};
use crate::resends::abandon;
use crate::rig::{ONE_SLOT, Rig, elasticsearch};
use crate::support::{Request, Serve, eventually};

const REMEMBERED: &str = "bulkweir_remembered_ids";

fn serve(node: &Node, directory: &Path) -> Serve {
    Serve::upstream(&node.url()).args([Path::new("--data-dir"), directory])
}

async fn rig_on(settings: Settings) -> (Rig, TempDir) {
    let (node, directory) = (Node::start(settings).unwrap(), tempdir().unwrap());
    (Rig { proxy: serve(&node, directory.path()).start().await, node }, directory)
}

async fn crash(rig: &mut Rig, directory: &TempDir) {
    rig.proxy.kill();
    rig.node.release();
    rig.proxy = serve(&rig.node, directory.path()).start().await;
}

fn segments(directory: &TempDir) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.to_string_lossy().contains("journal-")).collect()
}

#[tokio::test]
async fn a_resend_after_any_number_of_kills_gets_its_ids_and_a_twin_does_not() {
    let (mut rig, directory) = rig_on(elasticsearch()).await;
    let (request, acknowledged) = (documents("a", 3), documents("b", 2));
    rig.send(&acknowledged).await.assert_items(&[201; 2]);
    for _ in 0..2 {
        let _cut_off = rig.stall(Fault::HoldReply, &request).await;
        crash(&mut rig, &directory).await;
        assert_eq!(rig.proxy.metric(REMEMBERED).await, 3.0);
    }
    rig.send(&request).await.assert_items(&[201; 3]);
    assert_eq!(rig.node.count("t"), 5);

    crash(&mut rig, &directory).await;
    rig.send(&request).await.assert_items(&[201; 3]);
    rig.send(&acknowledged).await.assert_items(&[201; 2]);
    assert_eq!(rig.node.count("t"), 10);
}

#[tokio::test]
async fn the_requests_of_a_large_batch_are_all_struck() {
    let (node, directory) = (Node::start(elasticsearch()).unwrap(), tempdir().unwrap());
    let proxy = serve(&node, directory.path()).config(ONE_SLOT).start().await;
    let (mut rig, request) = (Rig { proxy, node }, documents("a", 1));
    for reply in rig.together([&request; 40]).await {
        reply.assert_items(&[201]);
    }
    crash(&mut rig, &directory).await;
    assert_eq!((rig.batches().len(), rig.proxy.metric(REMEMBERED).await), (1, 0.0));
}

#[tokio::test]
async fn ids_outlast_a_shutdown_and_a_rollover_but_not_a_deletion() {
    let (mut rig, directory) = rig_on(elasticsearch()).await;
    rig.put("/r-000001", json!({"aliases": {"alias": {"is_write_index": true}}}));
    abandon(&rig, &create_in("alias")).await;
    abandon(&rig, &create_in("gone")).await;
    assert_eq!(rig.send(&Request::new("DELETE", "/gone")).await.status, 200);
    rig.proxy.terminate();
    assert!(rig.proxy.exited().await.success());
    rig.set_up(http::Method::POST, "/alias/_rollover", json!({}));

    crash(&mut rig, &directory).await;
    assert_eq!(rig.proxy.metric(REMEMBERED).await, 1.0);
    rig.send(&create_in("alias")).await.assert_items(&[201]);
    assert_eq!(rig.node.count("alias"), 1);
}

#[tokio::test]
async fn the_directory_is_private_locked_and_holds_no_document_or_secret() {
    let node = Node::start(Settings { security: true, ..elasticsearch() }).unwrap();
    let directory = tempdir().unwrap();
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
    let rig = Rig { proxy: serve(&node, directory.path()).start().await, node };
    let authorization = Role::Admin.authorization();
    abandon(&rig, &documents("confidential", 1).header("Authorization", &authorization)).await;

    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(directory.path()), 0o700);
    for path in fs::read_dir(&directory).unwrap().map(|entry| entry.unwrap().path()) {
        let text = String::from_utf8_lossy(&fs::read(&path).unwrap()).into_owned();
        let secrets = ["confidential", "simulated", "admin", &authorization[6..]];
        assert!(mode(&path) == 0o600 && !secrets.iter().any(|it| text.contains(it)), "{path:?}");
    }
    let Err((status, log)) = serve(&rig.node, directory.path()).try_start().await else {
        panic!("a second proxy has started");
    };
    assert!(status.code() == Some(1) && log.contains("another bulkweir"), "{log}");
}

#[tokio::test]
async fn a_damaged_journal_is_not_believed() {
    // The last byte is the strike's. Without the strike, the twin would get the same id.
    let damages: [fn(&mut Vec<u8>); 2] = [|it| *it.last_mut().unwrap() ^= 1, |it| _ = it.pop()];
    for damage in damages {
        let (mut rig, directory) = rig_on(elasticsearch()).await;
        let request = documents("a", 1);
        rig.send(&request).await.assert_items(&[201]);
        rig.proxy.kill();
        let path = segments(&directory).pop().unwrap();
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();

        crash(&mut rig, &directory).await;
        rig.proxy.until_logged("damaged").await;
        rig.send(&request).await.assert_items(&[201]);
        assert_eq!(rig.node.count("t"), 2);
        assert_eq!(rig.proxy.status().await["journal"]["state"], "on");
    }
}

#[tokio::test]
async fn a_directory_that_is_deleted_is_made_again() {
    let (rig, directory) = rig_on(elasticsearch()).await;
    fs::remove_dir_all(&directory).unwrap();
    rig.proxy.until_logged("without a journal").await;
    rig.proxy.until_metric("bulkweir_journal_up", |up| up == 1.0).await;
    assert_eq!(segments(&directory).len(), 1);
}

#[tokio::test]
async fn a_directory_that_cannot_be_used_is_left_alone_and_stops_no_write() {
    let node = Node::start(elasticsearch()).unwrap();
    let (newer, shared) = (tempdir().unwrap(), tempdir().unwrap());
    fs::write(newer.path().join("version"), "2\n").unwrap();
    fs::write(shared.path().join("file"), "").unwrap();
    fs::set_permissions(&shared, fs::Permissions::from_mode(0o777)).unwrap();
    for (path, cause) in [
        (newer.path(), "format version"),
        (shared.path(), "open to other users"),
        (&shared.path().join("file/below"), "Not a directory"),
    ] {
        let proxy = serve(&node, path).start().await;
        documents("a", 1).send(proxy.addr).await.assert_items(&[201]);
        assert!(proxy.status().await["journal"]["cause"].to_string().contains(cause), "{cause}");
        assert!(proxy.log().contains(cause) && proxy.metric("bulkweir_journal_up").await == 0.0);
    }
    assert_eq!([&newer, &shared].map(|it| fs::read_dir(it).unwrap().count()), [1, 1]);
}

#[tokio::test]
async fn a_journal_that_runs_out_of_room_stops_no_write_and_lends_no_acknowledged_id() {
    let (node, directory) = (Node::start(elasticsearch()).unwrap(), tempdir().unwrap());
    let limited = serve(&node, directory.path()).under_shell("ulimit -f 1; exec \"$@\"");
    let mut rig = Rig { proxy: limited.start().await, node };
    let request = documents("a", 1);
    for _ in 0..20 {
        rig.send(&request).await.assert_items(&[201]);
    }
    assert_eq!(rig.proxy.status().await["journal"]["state"], "failed");
    crash(&mut rig, &directory).await;
    assert_eq!(rig.proxy.metric(REMEMBERED).await, 0.0);
}

#[tokio::test]
async fn the_journal_stays_small_and_keeps_its_ids_while_it_is_compacted() {
    let node = Settings { keep: Keep::Counts, log_requests: false, ..elasticsearch() };
    let (mut rig, directory) = rig_on(node).await;
    abandon(&rig, &documents("kept", 2)).await;
    let load = documents("load", 20_000);
    for _ in 0..12 {
        assert_eq!(rig.send(&load).await.status, 200);
    }
    let size = |path| fs::metadata(path).map_or(0, |it| it.len());
    let is_small = async || segments(&directory).into_iter().map(size).sum::<u64>() < 5 << 20;
    eventually("the journal is compacted", is_small).await;
    crash(&mut rig, &directory).await;
    assert_eq!(rig.proxy.metric(REMEMBERED).await, 2.0);
}
