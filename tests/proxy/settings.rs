//! Where settings come from, and how a wrong one is reported.

use bulkweir_loadtest::node::Node;

use crate::bodies::MIB;
use crate::rig::elasticsearch;
use crate::support::Serve;

/// Returns the message, which must hold each of `words`.
async fn assert_stops(serve: Serve, words: &[&str]) -> String {
    let Err((status, message)) = serve.try_start().await else {
        panic!("started in spite of {words:?}");
    };
    assert!(matches!(status.code(), Some(1 | 2)), "{status}: {message}");
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
    message
}

#[tokio::test]
async fn flags_win_over_variables_and_variables_over_the_file() {
    let node = Node::start(elasticsearch()).unwrap();
    let bare = || Serve::upstream(&node.url());
    let file = || bare().config("memory = '32MiB'\nmax_in_flight = 1");
    let variable = || file().env("BULKWEIR_MEMORY", "64MiB");
    for (serve, mebibytes) in [
        (file(), 32),
        (file().env("BULKWEIR_MEMORY", ""), 32),
        (variable(), 64),
        (variable().args(["--memory", "128MiB"]), 128),
    ] {
        let proxy = serve.start().await;
        // Requests get most of the budget, but not all.
        let budget = proxy.metric("bulkweir_memory_budget_bytes").await as usize;
        assert_eq!(budget.next_power_of_two(), mebibytes * MIB);
        // What the upper layers leave out still comes from the file.
        assert_eq!(proxy.metric("bulkweir_limit").await, 1.0);
    }
    assert!(bare().start().await.metric("bulkweir_limit").await > 1.0);
}

#[tokio::test]
async fn an_unknown_name_stops_start_up_and_is_shown_with_the_known_ones() {
    let node = Node::start(elasticsearch()).unwrap();
    let serve = || Serve::upstream(&node.url());
    for (toml, words) in [
        ("memroy = '1GiB'", ["memroy", "`memory`"]),
        ("[[index]]\npattern = 'a'\nids = 'auto'\nidz = 1", ["idz", "`ids`"]),
        ("[[profile]]\nuser_agent = 'a'\nhodl = '1s'", ["hodl", "`hold`"]),
    ] {
        assert_stops(serve().config(toml), &words).await;
    }
    let variable = serve().env("BULKWEIR_MEMROY", "1GiB");
    assert_stops(variable, &["BULKWEIR_MEMROY", "BULKWEIR_MEMORY"]).await;
    assert_stops(serve().args(["--memroy", "1GiB"]), &["--memroy", "--memory"]).await;
}

#[tokio::test]
async fn the_variables_that_kubernetes_sets_for_a_service_are_ignored() {
    let node = Node::start(elasticsearch()).unwrap();
    let names = ["BULKWEIR_SERVICE_HOST", "BULKWEIR_PORT", "BULKWEIR_PORT_9201_TCP_ADDR"];
    names
        .iter()
        .fold(Serve::upstream(&node.url()), |serve, name| serve.env(name, "x"))
        .start()
        .await;
}

#[tokio::test]
async fn a_bad_value_from_any_source_is_named_with_what_is_allowed() {
    let node = Node::start(elasticsearch()).unwrap();
    let serve = || Serve::upstream(&node.url());
    for (key, value, allowed) in [
        ("memory", "lots", "256MiB"),
        ("memory", "1MiB", "at least 16MiB"),
        ("batch_size", "1GiB", "from 1KiB to 100MiB"),
        ("max_in_flight", "0", "from 1 to"),
        ("threads", "1.5", "whole number"),
        ("attempt_timeout", "30", "25s"),
        ("attempt_timeout", "0s", "more than 0s"),
        ("log", "loud", "debug"),
        ("log", "trace", "debug"),
        ("harmless_header", "two words", "header name"),
        ("harmless_header", "Authorization", "credentials"),
    ] {
        let flag = format!("--{}", key.replace('_', "-"));
        let variable = format!("BULKWEIR_{}", key.to_uppercase());
        for source in [
            serve().config(&format!("{key} = '{value}'")),
            serve().env(&variable, value),
            serve().args([&flag, value]),
        ] {
            let message = assert_stops(source, &[allowed]).await;
            assert!(message.to_lowercase().replace('-', "_").contains(key), "{message}");
        }
    }
}

#[tokio::test]
async fn a_bad_rule_or_file_is_named_with_what_is_allowed() {
    let node = Node::start(elasticsearch()).unwrap();
    let serve = || Serve::upstream(&node.url());
    for (toml, words) in [
        ("[[index]]\npattern = 'a'\nids = 'sometimes'", ["ids", "`never`"]),
        ("[[index]]\nids = 'never'", ["index", "`pattern`"]),
        ("[[profile]]\nuser_agent = 'a'\nrefusal = 500", ["refusal", "429 or 503"]),
        ("[[profile]]\nuser_agent = 'a'\nhold = 25", ["hold", "25s"]),
        ("min_in_flight = 4\nmax_in_flight = 2", ["max_in_flight", "min_in_flight"]),
        ("listen = 9201", ["listen", "a host and a port"]),
        ("ca_file = 'absent.pem'", ["ca_file", "absent.pem"]),
        ("memory =", ["settings file", "line 1"]),
    ] {
        assert_stops(serve().config(toml), &words).await;
    }
    assert_stops(serve().args(["--config", "absent.toml"]), &["absent.toml"]).await;
    let not_pem = serve().args(["--ca-file", concat!(env!("CARGO_MANIFEST_DIR"), "/LICENSE")]);
    assert_stops(not_pem, &["ca_file", "BEGIN CERTIFICATE"]).await;
}

#[tokio::test]
async fn a_bad_upstream_is_named_and_its_password_is_not_repeated() {
    let node = Node::start(elasticsearch()).unwrap();
    let address = node.address();
    for url in [format!("{address}"), format!("ftp://{address}"), format!("http://{address}/?a")] {
        assert_stops(Serve::upstream(&url), &["upstream", "such as https://"]).await;
    }
    for password in ["hunter2", "hunter2,more"] {
        let serve = Serve::upstream(&format!("http://user:{password}@{address}"));
        let message = assert_stops(serve, &["upstream", "without credentials"]).await;
        assert!(!message.contains("hunter2"), "{message}");
    }
}
