//! Each shipper's requests, replayed. The shapes come from the shippers' source; none is run here.

mod needs;
mod table;

use std::io::Read;
use std::time::Duration;

use bulkweir::config::{Layer, Settings};
use bulkweir_loadtest::node::{BulkView, Fault, MAPPING_ERROR_MARK};
use flate2::read::GzDecoder;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::LocalSet;

use self::table::{CLOSED, Items, OWN_ID, Shipper};
use crate::rig::{HOLDS, ONE_SLOT, Rig, rejected_items, rejection};
use crate::support::{Failure, PATIENCE, Reply, Request};

/// Only the hold is changed, so the rest comes from the built-in profiles.
const SHORT_HOLDS: &str = r#"
    [[profile]]
    user_agent = "patient"
    hold = "10m"
    [[profile]]
    user_agent = "*"
    hold = "200ms"
"#;

#[tokio::test]
async fn every_shipper_is_merged_protected_and_answered_as_it_needs() {
    let mut failed = Vec::new();
    for shipper in table::shippers() {
        let name = shipper.name;
        eprintln!("replaying {name}");
        // A task of its own, so that one run names every row that fails.
        let tasks = LocalSet::new();
        let replay = tasks.spawn_local(async move {
            shipper.delivers().await;
            shipper.is_turned_away_as_it_needs().await;
        });
        failed.extend(tasks.run_until(replay).await.err().map(|_| name));
    }
    assert!(failed.is_empty(), "{failed:?}");
}

/// Fluent Bit and rsyslog send `_type` unless told not to.
#[tokio::test]
async fn a_type_that_the_cluster_refuses_fails_only_its_sender_and_in_the_clusters_words() {
    let rig = Rig::with(ONE_SLOT).await;
    let create = |keys| Request::bulk("/t/_bulk", format!("{{\"create\":{{{keys}}}}}\n{{}}\n"));
    let (plain, typed) = (create(""), create(r#""_type":"_doc""#));
    let [accepted, refused] = rig.together([&plain, &typed]).await;
    accepted.assert_items(&[201]);
    assert_eq!((refused.status, refused.text()), (400, rig.direct(&typed).await.text()));
}

/// A document that the node stores, or refuses if `status` is 400.
fn document(tag: &str, status: u64) -> Value {
    if status == 400 { json!({"tag": tag, MAPPING_ERROR_MARK: 1}) } else { json!({"tag": tag}) }
}

/// Rejects each action whose source holds `rejected`, every time.
fn reject_marked(view: &BulkView<'_>) -> Option<Fault> {
    let marked =
        |at: &usize| String::from_utf8_lossy(&view.actions[*at].source).contains("rejected");
    Some(rejected_items((0..view.actions.len()).filter(marked)))
}

impl Shipper {
    async fn delivers(&self) {
        let rig = self.start(&format!("{ONE_SLOT}{HOLDS}")).await;
        self.round(&rig, "calm", [201; 3], 400, Fault::Pass).await;
        self.round(&rig, "rough", [201, 400, 201], 201, rejected_items([3])).await;
        assert_eq!(rig.batches_with(&["rough-2"]), 2, "the rejected action was retried");
        if self.header("Expect").is_some() {
            self.is_asked_for_its_body(&rig).await;
        }
    }

    /// A proxy before a node on which the shipper has made its start-up calls.
    async fn start(&self, toml: &str) -> Rig {
        let rig = Rig::on(self.cluster.clone(), toml).await;
        rig.put("/_ingest/pipeline/tidy", json!({"processors": [{"trim": {"field": "tag"}}]}));
        // A failure store would turn the failing items on data streams into successes.
        let options = json!({"data_stream_options": {"failure_store": {"enabled": false}}});
        rig.put("/_component_template/logs@custom", json!({"template": options}));
        for (call, status) in &self.start_up {
            let mut call = call.clone();
            for name in ["User-Agent", "Authorization", "Accept-Encoding"] {
                call.headers.extend(self.header(name).map(|value| (name.into(), value.into())));
            }
            let reply = self.inflate(rig.send(&call).await);
            assert_eq!(reply.status, *status, "{call:?}\ngave {reply:?}");
            let seen = rig.node.requests().pop().unwrap();
            assert_eq!((seen.method.as_str(), &seen.target), (&*call.method, &call.target));
            needs::of_start_up(&call, &reply, self.cluster.flavour, rig.proxy.addr);
        }
        rig
    }

    /// Sends three documents in one batch with a neighbour's, which comes first and asks for a
    /// reply of another shape. `fault` strikes that batch.
    async fn round(&self, rig: &Rig, tag: &str, statuses: [u64; 3], beside: u64, fault: Fault) {
        let tags = [0, 1, 2].map(|n| format!("{tag}-{n}"));
        let own = self.bulk([0, 1, 2].map(|n| document(&tags[n], statuses[n])));
        let neighbour_tag = format!("{tag}-neighbour");
        let mut neighbour = self.bulk([document(&neighbour_tag, beside)]).agent("neighbour");
        neighbour = neighbour.without_header("Accept-Encoding");
        neighbour.target = neighbour.target.replace("filter_path=", "filter_path=errors,items,");

        let plug = rig.stall(Fault::HoldReply, &self.bulk([document(tag, 201)])).await;
        rig.node.push_fault(fault);
        let (neighbour, own) = (rig.submit(&neighbour).await, rig.submit(&own).await);
        rig.node.release();
        plug.reply().await;
        let (neighbour, reply) = (neighbour.reply().await, self.inflate(own.reply().await));

        assert_eq!(rig.batches_with(&[&neighbour_tag, &tags[0], &tags[2]]), 1, "merged");
        neighbour.assert_items(&[beside]);
        assert_eq!(neighbour.json()["errors"], beside == 400);
        needs::of_everyone(&reply, self.op(), &statuses);
        self.needs.iter().for_each(|need| need.check(&reply, &statuses));
        for (at, tag) in tags.iter().enumerate() {
            self.check_stored(rig, tag, statuses[at], &reply.items()[at]);
        }
    }

    /// One copy of an accepted document, under an id that the node was given.
    fn check_stored(&self, rig: &Rig, tag: &str, status: u64, item: &Value) {
        let mut copies = rig.node.documents(self.target);
        copies.retain(|copy| copy.json()["tag"] == tag);
        assert_eq!(copies.len(), usize::from(status == 201), "copies of {tag}");
        for copy in copies {
            assert!(rig.batches_with(&[&format!(r#""_id":"{}""#, copy.id)]) > 0, "{tag} had no id");
            assert_eq!(copy.id == tag, self.action.contains(OWN_ID), "{}", copy.id);
            assert!(item.get("_id").is_none_or(|id| *id == *copy.id), "{item}");
        }
    }

    /// curl sends the head alone, and loses a second on each request unless it is told to go on.
    async fn is_asked_for_its_body(&self, rig: &Rig) {
        let request = self.bulk([document("expected", 201)]);
        let wire = request.encode(rig.proxy.addr);
        let mut stream = TcpStream::connect(rig.proxy.addr).await.unwrap();
        stream.write_all(&wire[..wire.len() - request.body.len()]).await.unwrap();
        let mut line = [0; 12];
        tokio::time::timeout(PATIENCE, stream.read_exact(&mut line)).await.unwrap().unwrap();
        assert_eq!(String::from_utf8_lossy(&line), "HTTP/1.1 100");
    }

    async fn is_turned_away_as_it_needs(&self) {
        let (seconds, refusal, items) = self.profile;
        // No test can wait out the real holds. Below, a request without a User-Agent shows that
        // it is taken for rsyslog's.
        let rules = Settings::from_layer(Layer::default()).unwrap().rules;
        let hold = rules.profile(self.header("User-Agent").unwrap_or("rsyslog")).hold;
        assert_eq!(hold, Duration::from_secs(seconds));

        let rig = self.start(SHORT_HOLDS).await;
        // So that the short hold need not cover the look-ups.
        rig.send(&self.bulk([document("first", 201)]).agent("patient")).await;
        rig.node.set_fault_hook(reject_marked);
        let (taken, rejected) = (document("taken", 201), document("rejected", 201));
        for (documents, statuses) in
            [(vec![taken, rejected.clone()], &[201, 429][..]), (vec![rejected.clone()], &[429])]
        {
            match items {
                Items::Dropped => self.is_refused(&rig, self.bulk(documents), refusal).await,
                Items::Retried => {
                    let reply = self.inflate(rig.send(&self.bulk(documents)).await);
                    needs::of_everyone(&reply, self.op(), statuses);
                }
            }
        }
        rig.node.set_fault_hook(|_| Some(rejection()));
        self.is_refused(&rig, self.bulk([rejected]), refusal).await;
    }

    async fn is_refused(&self, rig: &Rig, request: Request, refusal: u16) {
        match request.try_send(rig.proxy.addr).await {
            Ok(reply) => assert_eq!(reply.status, refusal, "{reply:?}"),
            Err(failure) => assert!(refusal == CLOSED && matches!(failure, Failure::NoReply)),
        }
    }

    fn bulk(&self, documents: impl IntoIterator<Item = Value>) -> Request {
        let lines = |document: Value| {
            let action = self.action.replace(OWN_ID, document["tag"].as_str().unwrap());
            format!("{action}\n{document}{}", self.after_source)
        };
        let request = self.head.clone().body(documents.into_iter().map(lines).collect::<String>());
        if self.header("Content-Encoding").is_some() { request.gzipped() } else { request }
    }

    fn inflate(&self, mut reply: Reply) -> Reply {
        if let Some(encoding) = reply.header("Content-Encoding") {
            let accepted = self.header("Accept-Encoding").unwrap_or_default();
            assert!(accepted.contains(encoding), "{encoding} was not asked for");
            let mut plain = Vec::new();
            GzDecoder::new(&reply.body[..]).read_to_end(&mut plain).unwrap();
            reply.body = plain;
        }
        reply
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.iter().find(|(held, _)| held == name).map(|(_, value)| &**value)
    }

    fn op(&self) -> &str {
        self.action.split('"').nth(1).unwrap()
    }
}
