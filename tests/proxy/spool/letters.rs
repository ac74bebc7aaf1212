//! Dead letters, and the commands for them.

use std::fs;

use bulkweir_loadtest::node::{Fault, MAPPING_ERROR_MARK};
use serde_json::json;

use super::{ALWAYS, Spooling, is_spooled};
use crate::bodies::{bulk, index, unmappable};
use crate::support::{Request, Serve};

const KEPT: &str = "[[index]]\npattern = 't'\ndead_letters = true";

/// Three letters: of `one` for `t` and for `other`, and of `two` for `t`, with another error.
async fn with_letters() -> (Spooling, String) {
    let rig = Spooling::with(ALWAYS).await;
    let of = |client, request: Request| request.header("X-Bulkweir-Client", client);
    let first = of("one", bulk([index("good", json!({})), unmappable()].concat()));
    let id = rig.spool(&first).await.item_ids().remove(1);
    rig.until_delivered().await;
    rig.spool(&of("one", bulk(unmappable()).at("/other/_bulk"))).await;
    rig.spool(&of("two", bulk([json!({"update": {"_id": "late"}}), json!({"doc": {"n": 1}})])))
        .await;
    rig.until_delivered().await;
    (rig, id)
}

#[tokio::test]
async fn a_letter_has_what_it_takes_to_mend_it_and_filters_choose_among_them() {
    let (mut rig, id) = with_letters().await;
    assert_eq!(rig.proxy.metric("bulkweir_dead_letters_total").await, 3.0);
    let letter = rig.letters(&[]).await.remove(0);
    assert_eq!(
        (&letter["client"], &letter["index"], &letter["status"]),
        (&json!("one"), &json!("t"), &json!(400))
    );
    assert_eq!(
        (&letter["action"], &letter["source"]),
        (&json!({"index": {"_id": id}}), &unmappable()[1])
    );
    assert!(letter["error"]["type"].to_string().contains("parsing_exception"), "{letter}");
    let age =
        humantime::parse_rfc3339(letter["time"].as_str().unwrap()).unwrap().elapsed().unwrap();
    assert!(age.as_secs() < 600, "{letter}");

    rig.rig.proxy.kill();
    for (filter, count) in [
        (&["--index", "t"][..], 2),
        (&["--index", "t,o*"], 3),
        (&["--client", "one"], 2),
        (&["--client", "one", "--index", "t"], 1),
        (&["--error", "404"], 1),
        (&["--error", "*parsing_exception"], 2),
        (&["--error", "*document missing*"], 1),
        (&["--client", "nobody"], 0),
    ] {
        assert_eq!(rig.letters(filter).await.len(), count, "{filter:?}");
    }
    assert_eq!(rig.dead_letters(&["purge", "--client", "one"]).await, (0, "2 purged\n".into()));
    assert_eq!(rig.letters(&[]).await[0]["client"], "two");
    let (code, output) =
        Serve::dead_letters().args(["list", "--data-dir", "mistyped"]).output().await;
    assert!(code == 1 && output.contains("not the data directory"), "{output}");
}

#[tokio::test]
async fn a_replay_removes_what_is_stored_and_keeps_what_is_refused_again() {
    let (rig, _) = with_letters().await;
    rig.direct(&bulk(index("late", json!({})))).await.assert_items(&[201]);
    rig.node.push_fault(Fault::error(503, "cluster_block_exception", "no master"));
    assert_eq!((rig.dead_letters(&["replay"]).await.0, rig.letters(&[]).await.len()), (1, 3));

    let (code, output) = rig.dead_letters(&["replay"]).await;
    assert!(code == 1 && output.contains("1 stored, 2 refused again"), "{output}");
    assert_eq!((rig.source_of("late"), rig.letters(&[]).await.len()), (Some(json!({"n": 1})), 2));
    // The proxy goes on in the file that has taken the old one's place.
    rig.spool(&bulk(unmappable())).await;
    rig.until_delivered().await;
    assert_eq!(rig.dead_letters(&["purge"]).await, (0, "3 purged\n".into()));
    rig.proxy.until_metric("bulkweir_dead_letter_bytes", |bytes| bytes == 0.0).await;
}

#[tokio::test]
async fn an_edited_list_is_replayed_as_editors_save_it_or_not_at_all() {
    let (rig, id) = with_letters().await;
    let mut letter = rig.letters(&["--client", "one", "--index", "t"]).await.remove(0);
    letter["source"] = json!({"mended": "a  b"});
    let (line, pretty) = (letter.to_string(), serde_json::to_string_pretty(&letter).unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    let replay = async |bytes: Vec<u8>| {
        fs::write(&file, bytes).unwrap();
        rig.dead_letters(&["replay", file.path().to_str().unwrap()]).await
    };
    let utf_16 = format!("\u{feff}{line}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, cause) in [
        (utf_16, "UTF-16"),
        (format!("[{line}]").into(), "array"),
        (line.replace(r#""index":"t""#, r#""index":"u""#).into(), "change both"),
        (line.replace(r#"{"index":{"#, r#"{"delete":{"#).into(), "takes no source"),
        (format!("{line}\n{{\"url\"").into(), "line 2"),
        (format!("{line}\n{}", line.replace("\"source\"", "\"sorce\"")).into(), "sorce"),
        (format!("{line}\n{}", line.replace("/t/_bulk", "/t/_close")).into(), "line 2"),
    ] {
        let (code, output) = replay(bytes).await;
        assert!(code == 1 && output.contains(cause) && rig.source_of(&id).is_none(), "{output}");
    }
    for text in [format!("\u{feff}{line}\r\n\r\n"), pretty.replace('\n', "\r\n"), line] {
        assert_eq!(
            replay(text.into()).await,
            (0, "1 stored, 0 refused again, 0 not sent\n".into())
        );
        assert_eq!((rig.source_of(&id), rig.node.count("t")), (Some(letter["source"].clone()), 2));
    }
    assert_eq!(rig.letters(&[]).await.len(), 2);
}

#[tokio::test]
async fn ordinary_writes_leave_letters_only_where_that_is_asked_for() {
    let rig = Spooling::with(KEPT).await;
    rig.send(&bulk(unmappable()).at("/other/_bulk")).await.assert_items(&[400]);
    assert!(rig.files("dead-letters").is_empty());

    let sources: [&[u8]; 2] = [b"{\"cut\":", b"{\"latin\":\"\xE9\""];
    let body = sources.map(|source| [b"{\"index\":{}}\n", source, b"\n"].concat()).concat();
    let reply = rig.send(&Request::bulk("/t/_bulk", body.clone())).await;
    assert!(!is_spooled(&reply) && reply.item_statuses() == [400; 2], "{reply:?}");
    let single = Request::new("PUT", "/t/_doc/1?routing=r")
        .json(&json!({}))
        .body(format!("{{\n\"{MAPPING_ERROR_MARK}\": 1}}"));
    assert_eq!(rig.send(&single).await.status, 400);
    let letters = rig.letters(&[]).await;
    assert!(
        letters[0]["source_text"] == "{\"cut\":" && letters[1]["source_base64"].is_string(),
        "{letters:?}"
    );
    assert_eq!(
        (&letters[2]["method"], &letters[2]["url"]),
        (&json!("PUT"), &json!("/t/_doc/1?routing=r"))
    );

    // They go again byte for byte.
    assert!(rig.dead_letters(&["replay"]).await.1.contains("3 refused again"));
    let requests = rig.node.requests();
    assert_eq!(
        (&requests[requests.len() - 2].body[..], &requests[requests.len() - 1].body[..]),
        (&body[..], &single.body[..])
    );
}

#[tokio::test]
async fn a_damaged_line_costs_only_itself() {
    let (rig, _) = with_letters().await;
    let path = rig.directory.path().join("dead-letters");
    let text = fs::read_to_string(&path).unwrap().replacen("\"other\"", "\"0ther\"", 1);
    fs::write(&path, text + "\n1 12345678 {\"cut off").unwrap();
    rig.spool(&bulk(unmappable())).await;
    rig.until_delivered().await;
    let (code, output) = rig.dead_letters(&["list"]).await;
    assert!(
        code == 0 && output.lines().count() == 4 && output.contains("2 of the lines"),
        "{output}"
    );
}

#[tokio::test]
async fn what_a_client_had_no_right_to_write_is_replayed_only_on_request() {
    let rig = Spooling::with(KEPT).await;
    rig.node.set_fault_hook(|_| Some(Fault::items([0], 403, "security_exception", "no right")));
    rig.send(&bulk(index("d", json!({})))).await.assert_items(&[403]);
    rig.node.clear_faults();
    assert_eq!((rig.dead_letters(&["replay"]).await.0, rig.node.count("t")), (1, 0));
    assert_eq!((rig.dead_letters(&["replay", "--force"]).await.0, rig.node.count("t")), (0, 1));
}

#[tokio::test]
async fn a_parameter_that_may_be_a_token_is_not_kept() {
    let rig = Spooling::with(KEPT).await;
    let request = Request::new("PUT", "/t/_doc/1?jwt=secret&routing=r").json(&unmappable()[1]);
    assert_eq!(rig.send(&request).await.status, 400);
    assert_eq!(rig.letters(&[]).await[0]["url"], "/t/_doc/1?routing=r");
}
