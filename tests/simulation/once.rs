//! "Once" through rollovers, crashes of the proxy, and a gateway that hides a client's leaving.
//!
//! Shippers send documents without ids, many of them twins, until each is acknowledged.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkweir::bulk::{CallKind, Harmless, Route, read_actions};
use bulkweir::client::ItemErrors::{Drops, Reports, Retries, Retries429};
use bulkweir::client::{Client, Profile};
use bulkweir::config::Settings;
use bulkweir::engine::RequestId;
use bulkweir::request::{Kind, Payload};
use bulkweir::targets::WriteIndices;
use bulkweir_loadtest::node::{IndexState, Role, Write};
use fastrand::Rng;
use http::Method;

use crate::actions::{TAG_KEY, Tag, tag_of};
use crate::cluster::{self, PLAIN, STEERED};
use crate::driver::{Answer, Driver};
use crate::faults::Faults;
use crate::seeds::{self, Findings, one_in, pick};
use crate::told::{Claim, Told};

const ROLLING: &str = "rolling";
const STORM: Duration = Duration::from_secs(4);
const DOCUMENTS: usize = 60;
/// `ingest` lets re-sends wait this long after a restart.
const RESTART_TIME: Duration = Duration::from_secs(2);

/// Twins are documents with the same tag.
#[derive(Clone, Copy)]
struct Document {
    tag: Tag,
    target: &'static str,
}

struct Shipper {
    client: Arc<Client>,
    op: &'static str,
    timeout: Duration,
    is_behind_gateway: bool,
    backlog: Vec<Document>,
    last: Option<Document>,
}

/// A request that the proxy takes for open.
struct Call {
    shipper: usize,
    documents: Vec<Document>,
    request: RequestId,
    arrived: Instant,
    answer: Option<Answer>,
    /// Its client has timed out behind the gateway.
    has_left: bool,
    /// A re-send of its documents has arrived after its hold.
    is_resent: bool,
}

enum Event {
    Write(usize),
    TimeOut(usize),
    Deliver(usize),
    Weather,
    Stall,
    Rollover,
    Compact,
    Crash,
    Heal,
}

#[derive(Default)]
struct Ledger {
    /// For each tag, how many documents were sent on purpose.
    documents: BTreeMap<Tag, usize>,
    /// Every success that the proxy took for delivered.
    delivered: Vec<(Tag, String)>,
    /// How often each has been sent again beside an open request.
    resends: BTreeMap<Tag, usize>,
    /// How many further copies the documented edges allow.
    excused: BTreeMap<Tag, usize>,
}

struct World<'a> {
    rng: Rng,
    start: Instant,
    now: Instant,
    events: BTreeMap<(Instant, usize), Event>,
    serial: usize,
    driver: Driver<usize>,
    faults: Faults,
    shippers: Vec<Shipper>,
    calls: BTreeMap<usize, Call>,
    documents_left: usize,
    up_from: Instant,
    rollovers: usize,
    ledger: Ledger,
    findings: &'a mut Findings,
}

#[test]
fn twins_are_never_lost_and_copies_come_only_from_the_edges() {
    seeds::explore(1500, |rng, findings| World::new(rng.fork(), findings).run());
}

#[test]
fn a_chunk_of_fluent_bits_is_known_after_its_longest_back_off() {
    let mut findings = Findings::default();
    let mut world = World::new(Rng::with_seed(1), &mut findings);
    let profile = Settings::from_layer(Default::default()).unwrap().rules.profile("Fluent-Bit");
    world.shippers[0].client = Arc::new(Client::new("Fluent Bit", profile));
    let chunk = [PLAIN, STEERED].map(|target| Document { tag: 1, target });
    for (state, is_stored) in [(IndexState::Blocked, false), (IndexState::Healthy, true)] {
        let (payload, driver) = (world.payload(0, &chunk), &mut world.driver);
        driver.node.set_index_state(world.now, STEERED, state);
        driver.write(world.now, payload, 0);
        let answer = loop {
            driver.advance(world.now, |_| None);
            match driver.poll_answer() {
                Some((_, answer)) => break answer,
                None => world.now = world.now.max(driver.poll_timeout().unwrap()),
            }
        };
        driver.deliver(world.now, &answer, true);
        assert_eq!(Told::read(&answer).claim(0, false) == Claim::Stored, is_stored);
        assert_eq!(driver.node.count(PLAIN), 1);
        world.now += Duration::from_secs(2000);
    }
}

fn write_index(rollovers: usize) -> String {
    format!("{ROLLING}-{:06}", rollovers + 1)
}

impl<'a> World<'a> {
    fn new(mut rng: Rng, findings: &'a mut Findings) -> Self {
        let now = Instant::now();
        let mut node = cluster::start(now, &mut rng, false);
        let alias = format!(r#"{{"aliases":{{"{ROLLING}":{{"is_write_index":true}}}}}}"#);
        assert_eq!(node.call(Method::PUT, &format!("/{}", write_index(0)), &alias).status, 200);
        let faults = Faults::new(now, rng.fork(), &mut node, true);
        let limits = Settings::from_layer(Default::default()).unwrap().limits;
        let timeout = Duration::from_secs(pick(&mut rng, &[1, 120]));
        let mut driver = Driver::new(now, &limits, rng.u64(..), node, timeout);
        driver.may_read = !one_in(&mut rng, 4);
        driver.restart(now, rng.u64(..), Some(Vec::new()));
        let shipper = |number: usize| {
            let hold = Duration::from_millis(pick(&mut rng, &[200, 400]));
            let item_errors = pick(&mut rng, &[Retries, Retries, Retries429, Reports, Drops]);
            let profile = Profile { hold, item_errors, ..Profile::default() };
            Shipper {
                client: Arc::new(Client::new(&number.to_string(), profile)),
                op: pick(&mut rng, &["index", "create"]),
                timeout: Duration::from_millis(pick(&mut rng, &[300, 500, 500, 60_000])),
                is_behind_gateway: !one_in(&mut rng, 3),
                backlog: Vec::new(),
                last: None,
            }
        };
        let shippers = (0..3).map(shipper).collect();
        let (events, calls, ledger) = Default::default();
        Self {
            rng,
            start: now,
            now,
            events,
            serial: 0,
            driver,
            faults,
            shippers,
            calls,
            documents_left: DOCUMENTS,
            up_from: now,
            rollovers: 0,
            ledger,
            findings,
        }
    }

    fn set(&mut self, after: Duration, event: Event) {
        self.serial += 1;
        self.events.insert((self.now + after, self.serial), event);
    }

    fn set_within(&mut self, span: Duration, event: Event) {
        let after = span.mul_f64(self.rng.f64());
        self.set(after, event);
    }

    fn run(mut self) {
        for shipper in 0..self.shippers.len() {
            for _ in 0..self.rng.usize(1..=2) {
                self.set_within(STORM / 40, Event::Write(shipper));
            }
        }
        let kinds: [fn() -> Event; 5] = [
            || Event::Weather,
            || Event::Stall,
            || Event::Rollover,
            || Event::Compact,
            || Event::Crash,
        ];
        for kind in kinds {
            for _ in 0..self.rng.usize(..4) {
                let span = STORM / pick(&mut self.rng, &[1, 4]);
                self.set_within(span, kind());
            }
        }
        self.set(STORM, Event::Heal);
        loop {
            let next_event = self.events.first_key_value().map(|((at, _), _)| *at);
            let Some(next) = next_event.into_iter().chain(self.driver.poll_timeout()).min() else {
                return self.check();
            };
            assert!(next < self.start + Duration::from_secs(3600), "the run never comes to rest");
            self.now = self.now.max(next);
            if next_event == Some(next) {
                let (_, event) = self.events.pop_first().unwrap();
                self.handle(event);
            }
            self.driver.advance(self.now, |request| self.faults.strike(request));
            while let Some((number, answer)) = self.driver.poll_answer() {
                self.calls.get_mut(&number).unwrap().answer = Some(answer);
                self.set_within(Duration::from_micros(300), Event::Deliver(number));
            }
        }
    }

    fn handle(&mut self, event: Event) {
        let (now, node) = (self.now, &mut self.driver.node);
        match event {
            Event::Write(shipper) if now < self.up_from => {
                self.set(self.up_from - now, Event::Write(shipper));
            }
            Event::Write(shipper) => self.write(shipper),
            Event::TimeOut(number) => self.time_out(number),
            Event::Deliver(number) => self.deliver(number),
            Event::Weather => self.faults.change_weather(now, node),
            Event::Stall => {
                let name = write_index(self.rollovers);
                node.set_index_state(
                    now,
                    pick(&mut self.rng, &[PLAIN, &name]),
                    IndexState::Stalled,
                );
            }
            Event::Rollover => {
                let reply = node.call(Method::POST, &format!("/{ROLLING}/_rollover"), "");
                assert_eq!(reply.status, 200);
                self.rollovers += 1;
            }
            Event::Compact => self.driver.compact_journal(now),
            Event::Crash => self.crash(),
            Event::Heal => {
                self.documents_left = 0;
                self.faults.heal(now, node);
                for rollovers in 0..=self.rollovers {
                    node.set_index_state(now, &write_index(rollovers), IndexState::Healthy);
                }
            }
        }
    }

    fn compose(&mut self, number: usize) -> Vec<Document> {
        let (shipper, size) = (&mut self.shippers[number], self.rng.usize(1..=6));
        let mut documents: Vec<_> =
            shipper.backlog.drain(..size.min(shipper.backlog.len())).collect();
        while documents.len() < size && self.documents_left > 0 {
            self.documents_left -= 1;
            let target = pick(&mut self.rng, &[ROLLING, ROLLING, PLAIN, STEERED]);
            let new = Document { tag: self.documents_left as Tag + 1, target };
            let document = shipper.last.filter(|_| one_in(&mut self.rng, 3)).unwrap_or(new);
            *self.ledger.documents.entry(document.tag).or_default() += 1;
            documents.push(*shipper.last.insert(document));
        }
        documents
    }

    fn payload(&mut self, shipper: usize, documents: &[Document]) -> Payload {
        let Shipper { client, op, .. } = &self.shippers[shipper];
        let action = |Document { tag, target }: &Document| {
            format!("{{\"{op}\":{{\"_index\":\"{target}\"}}}}\n{{{TAG_KEY}{tag}}}\n")
        };
        let body: String = documents.iter().map(action).collect();
        let request = http::Request::post("/_bulk").header("content-type", "application/json");
        let request = request.header("authorization", Role::Admin.authorization());
        // As from a service mesh.
        let (head, ()) =
            request.header("x-mesh", self.rng.u8(..2).to_string()).body(()).unwrap().into_parts();
        let CallKind::Bulk(endpoint, _) = CallKind::read(&head.method, &head.uri) else { panic!() };
        let route = Route::new(endpoint, &head.headers, &Harmless::default()).unwrap();
        let actions = read_actions(body.as_bytes(), None).unwrap();
        let mut payload =
            Payload::new(client.clone(), route.into(), Kind::Bulk, body.into(), actions);
        for target in &payload.actions.targets {
            let mut id_policy = cluster::id_policy(&target.name);
            if &*target.name == ROLLING {
                id_policy.write_indices = WriteIndices::new([&*write_index(self.rollovers)], false);
            }
            payload.id_policies.push(id_policy);
        }
        payload
    }

    fn write(&mut self, shipper: usize) {
        let documents = self.compose(shipper);
        if documents.is_empty() {
            return;
        }
        let (now, hold) = (self.now, self.shippers[shipper].client.profile.hold);
        for call in self.calls.values_mut().filter(|it| it.has_left && it.answer.is_none()) {
            let has = |all: &[Document], one: &Document| all.iter().any(|it| it.tag == one.tag);
            let shared: Vec<_> = call.documents.iter().filter(|it| has(&documents, it)).collect();
            let is_clear = now >= call.arrived + hold
                && (shared.len() == call.documents.len()
                    || documents.iter().all(|it| has(&call.documents, it)))
                && shared.iter().all(|it| self.ledger.documents[&it.tag] == 1)
                && shared
                    .iter()
                    .all(|it| self.ledger.resends.get(&it.tag).is_none_or(|it| *it < 3))
                && shared.iter().all(|it| !self.ledger.excused.contains_key(&it.tag));
            call.is_resent |= is_clear && !shared.is_empty();
            for document in shared {
                *self.ledger.resends.entry(document.tag).or_default() += 1;
                // A few shared actions, or those of twins, do not show that a client has left.
                if !is_clear {
                    self.ledger.excuse(document.tag);
                }
            }
        }
        let payload = self.payload(shipper, &documents);
        self.serial += 1;
        let number = self.serial;
        let request = self.driver.write(now, payload, number);
        let (answer, has_left, is_resent) = Default::default();
        let call = Call { shipper, documents, request, arrived: now, answer, has_left, is_resent };
        self.calls.insert(number, call);
        if now < self.start + STORM {
            self.set(self.shippers[shipper].timeout, Event::TimeOut(number));
        }
    }

    fn resend(&mut self, shipper: usize, documents: &[Document]) {
        self.shippers[shipper].backlog.extend(documents);
        let pause = Duration::from_millis(pick(&mut self.rng, &[1, 60, 300]));
        self.set_within(pause, Event::Write(shipper));
    }

    fn time_out(&mut self, number: usize) {
        let Some(call) = self.calls.get_mut(&number) else { return };
        let (shipper, documents) = (call.shipper, call.documents.clone());
        let Shipper { is_behind_gateway, timeout, client, .. } = &self.shippers[shipper];
        if *is_behind_gateway {
            call.has_left = true;
            // Its re-send cannot be told from a twin.
            if *timeout < client.profile.hold {
                documents.iter().for_each(|it| self.ledger.excuse(it.tag));
            }
        } else {
            let call = self.calls.remove(&number).unwrap();
            match &call.answer {
                Some(answer) => self.driver.deliver(self.now, answer, false),
                None => assert!(self.driver.cancel(self.now, call.request)),
            }
        }
        self.resend(shipper, &documents);
    }

    fn deliver(&mut self, number: usize) {
        let Some(call) = self.calls.remove(&number) else { return };
        let answer = call.answer.as_ref().unwrap();
        self.driver.deliver(self.now, answer, true);
        let (told, mut failed) = (Told::read(answer), Vec::new());
        let is_cut_off = self.now < self.start + STORM && one_in(&mut self.rng, 200);
        for (position, document) in call.documents.iter().enumerate() {
            if told.claim(position, false) != Claim::Stored {
                failed.push(*document);
                continue;
            }
            let id = told.item(position).and_then(|item| item.id.clone()).unwrap();
            self.ledger.delivered.push((document.tag, id));
            let rule = "an overdue request is not acknowledged once its re-send has arrived";
            self.findings.require(rule, !call.is_resent, || format!("tag {}", document.tag));
            if call.has_left || is_cut_off {
                self.ledger.excuse(document.tag);
            }
        }
        self.findings.reach("a re-send takes the ids of an open request", call.is_resent);
        if !call.has_left {
            self.resend(call.shipper, if is_cut_off { &call.documents } else { &failed });
        }
        if is_cut_off {
            self.crash();
        }
    }

    fn crash(&mut self) {
        let mut journal = self.driver.journal.take().unwrap();
        if one_in(&mut self.rng, 8) {
            // The machine went down with it, so the journal is not believed.
            journal.clear();
            let open = self.calls.values().flat_map(|call| &call.documents);
            let backlogs = self.shippers.iter().flat_map(|shipper| &shipper.backlog);
            open.chain(backlogs).for_each(|it| self.ledger.excuse(it.tag));
        }
        self.driver.restart(self.now, self.rng.u64(..), Some(journal));
        let restored = self.driver.snapshot(self.now).remembered_ids;
        self.findings.reach("ids are restored from the journal", restored > 0);
        self.up_from = self.now + RESTART_TIME / pick(&mut self.rng, &[1, 100]);
        for call in std::mem::take(&mut self.calls).into_values().filter(|it| !it.has_left) {
            self.resend(call.shipper, &call.documents);
        }
    }

    fn check(self) {
        let Self { driver, ledger, findings, .. } = self;
        let sent_at: BTreeMap<_, _> = driver.trips.iter().map(|it| (it.at_node, it.sent)).collect();
        let mut by_id: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for write in driver.node.writes() {
            by_id.entry(write.action.id.clone().unwrap()).or_default().push(write);
        }
        let mut acknowledged = BTreeSet::new();
        for (tag, id) in &ledger.delivered {
            let is_its =
                |writes: &Vec<&_>| writes.iter().all(|it: &&Write| tag_of(&it.action) == *tag);
            let has_own_copy = acknowledged.insert(id) && by_id.get(id).is_some_and(is_its);
            let rule = "every acknowledged document has a copy of its own";
            findings.require(rule, has_own_copy, || format!("tag {tag}, id {id}"));
        }
        for (tag, sent) in &ledger.documents {
            let ids = by_id.values().filter(|writes| tag_of(&writes[0].action) == *tag).count();
            let excused = ledger.excused.get(tag).copied().unwrap_or(0);
            let story = || format!("tag {tag}: {sent} sent, {ids} stored, {excused} excused");
            findings.require("no document is lost", ids >= *sent, story);
            findings.require("only an edge gives a second id", ids <= sent + excused, story);
            findings.reach("twins are stored apart", *sent > 1 && ids == *sent);
        }
        for (id, writes) in by_id.iter().filter(|_| driver.may_read) {
            let first = writes[0];
            // The first copy was not there yet when the proxy looked for it.
            let is_late = |later: &&&Write| first.at >= sent_at[&Some(later.request)];
            let mut elsewhere = writes.iter().filter(|it| it.action.index != first.action.index);
            let rule = "a stored document is not written to the next index too";
            findings
                .require(rule, elsewhere.all(|it| is_late(&it)), || format!("{id}: {writes:#?}"));
        }
        findings.reach("a copy is found in an old index", driver.may_read && driver.found > 0);
        findings.reach("a confirmed copy spares a write", !driver.may_read && driver.found > 0);
    }
}

impl Ledger {
    fn excuse(&mut self, tag: Tag) {
        *self.excused.entry(tag).or_default() += 1;
    }
}
