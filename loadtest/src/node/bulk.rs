//! One bulk on its way through the node: placing its actions on shards, and its reply.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::action::{Action, Op};
use super::catalog::{Catalog, date_math};
use super::failure::Failure;
use super::index::Index;
use super::templates::Kind;
use super::write::{self, Written};
use super::{Flavour, IndexState, PIPELINE_DROP_MARK, PIPELINE_FAIL_MARK, Role, Settings};

pub(super) type States = BTreeMap<String, IndexState>;

/// A state set on a data stream holds for its backing indices.
pub(super) fn state_of(states: &States, index: &Index) -> IndexState {
    let state = states.get(&*index.name).or_else(|| states.get(index.stream.as_ref()?));
    state.copied().unwrap_or_default()
}

pub(super) struct Item {
    /// Once placed, its index is the concrete one and it has an id.
    pub action: Action,
    /// `None` while its shard's turn is still to come.
    pub result: Option<Result<Written, Box<Failure>>>,
    pub generated_id: bool,
    in_failure_store: bool,
    /// A pipeline dropped or failed it, so it went to no shard.
    was_ended_early: bool,
}

/// The items of one bulk that go to one shard: a queue entry.
pub(super) struct Share {
    pub index: Arc<str>,
    pub shard: u32,
    pub positions: Vec<usize>,
}

pub(super) struct Bulk {
    pub items: Vec<Item>,
    ran_pipeline: bool,
}

/// What all actions with the same op, target and pipeline have in common.
struct Target {
    index: Arc<str>,
    /// The position of the index among those that this bulk touches.
    slot: usize,
    needs_routing: bool,
    refuses_ids: bool,
    append_only: bool,
    has_pipeline: bool,
}

impl Bulk {
    pub fn new(actions: Vec<Action>) -> Self {
        let item = |action: Action| Item {
            generated_id: action.id.is_none(),
            action,
            result: None,
            in_failure_store: false,
            was_ended_early: false,
        };
        Self { items: actions.into_iter().map(item).collect(), ran_pipeline: false }
    }

    pub fn fail(&mut self, position: usize, failure: Failure) {
        if let Some(item) = self.items.get_mut(position).filter(|item| !item.was_ended_early) {
            item.result = Some(Err(Box::new(failure)));
        }
    }

    /// Resolves names, creates indices and ids, and groups the items by shard.
    pub fn place(
        &mut self,
        catalog: &mut Catalog,
        states: &States,
        role: Role,
        settings: &Settings,
    ) -> Result<Vec<Share>, Failure> {
        let mut touched = Vec::new();
        let mut shares: BTreeMap<(usize, u32), Vec<usize>> = BTreeMap::new();
        let mut last: Option<(Action, Result<Target, Failure>)> = None;
        for (position, item) in self.items.iter_mut().enumerate() {
            let action = &mut item.action;
            last.take_if(|(last, _)| {
                (last.op, &last.index, &last.pipeline, last.require_alias)
                    != (action.op, &action.index, &action.pipeline, action.require_alias)
            });
            let (_, target) = last.get_or_insert_with(|| {
                let target = role.may_write(action, settings.flavour).and_then(|()| {
                    let name = resolve(action, catalog, settings)?;
                    let index = &catalog.indices[&name];
                    let has_pipeline = check_pipelines(action, index, catalog)?;
                    self.ran_pipeline |= has_pipeline;
                    let target = Target::new(index, state_of(states, index), &mut touched)?;
                    Ok(Target { has_pipeline, ..target })
                });
                (action.clone(), target)
            });
            if item.result.is_none() && target.as_ref().is_ok_and(|it| it.has_pipeline) {
                item.result = run_pipeline(action);
                item.was_ended_early = item.result.is_some();
                if item.was_ended_early {
                    continue;
                }
            }
            let refusal = match target {
                Ok(target) => target.refusal(action, settings.flavour)?,
                Err(failure) => Some(failure.clone()),
            };
            if let Some(failure) = refusal {
                item.result.get_or_insert(Err(Box::new(failure)));
            } else if let Ok(target) = target {
                action.index = Some(target.index.clone());
                let id = action.id.get_or_insert_with(|| catalog.new_id());
                let shard =
                    catalog.indices[&target.index].shard_of(action.routing.as_ref().unwrap_or(id));
                if item.result.is_none() {
                    shares.entry((target.slot, shard)).or_default().push(position);
                }
            }
        }
        let share = |((slot, shard), positions): ((usize, u32), _)| Share {
            index: touched[slot].clone(),
            shard,
            positions,
        };
        Ok(shares.into_iter().map(share).collect())
    }

    /// Carries out one share, in request order.
    pub fn write(&mut self, share: &Share, catalog: &mut Catalog, settings: &Settings) {
        let index = catalog.indices.get_mut(&share.index);
        let Some(index) = index.filter(|index| (share.shard as usize) < index.shards.len()) else {
            return self.fail_share(share, &Failure::no_index(&share.index));
        };
        let time_series = index.setting("index.mode") == Some("time_series");
        let failure_store = index.stream.clone().filter(|_| index.definition.failure_store);
        for &position in &share.positions {
            let item = &mut self.items[position];
            let result = if time_series && !item.generated_id && item.action.op != Op::Delete {
                Err(time_series_refusal(&item.action, index, settings.flavour))
            } else {
                write::apply(index, share.shard, &item.action, settings)
            };
            item.result = Some(result.map_err(Box::new));
        }
        if let Some(stream) = failure_store {
            for &position in &share.positions {
                self.items[position].divert(&stream, catalog, settings);
            }
        }
    }

    pub fn fail_share(&mut self, share: &Share, failure: &Failure) {
        for &position in &share.positions {
            self.fail(position, failure.clone());
        }
    }

    pub fn render(&self, took: Duration, flavour: Flavour) -> Vec<u8> {
        let errors = self.items.iter().any(|item| matches!(item.result, Some(Err(_))));
        let ingest = if self.ran_pipeline { r#","ingest_took":0"# } else { "" };
        let took = took.as_millis();
        let head = match flavour {
            Flavour::Elasticsearch => {
                format!(r#"{{"errors":{errors},"took":{took}{ingest},"items":["#)
            }
            Flavour::OpenSearch => {
                format!(r#"{{"took":{took}{ingest},"errors":{errors},"items":["#)
            }
        };
        let mut out = Vec::with_capacity(64 + self.items.len() * 220);
        out.extend_from_slice(head.as_bytes());
        for (position, item) in self.in_reply_order(flavour).into_iter().enumerate() {
            out.extend_from_slice(if position == 0 { b"{\"" } else { b",{\"" });
            out.extend_from_slice(item.action.op.name().as_bytes());
            out.extend_from_slice(b"\":{");
            item.render_members(&mut out);
            if let Some(Ok(written)) = item.result {
                number(&mut out, r#","status":"#, written.status().into());
            }
            out.extend_from_slice(b"}}");
        }
        out.extend_from_slice(b"]}");
        out
    }

    /// OpenSearch lists the items that pipelines ended in the order in which they ended, in the
    /// places of those items. Here every drop comes before every failure.
    fn in_reply_order(&self, flavour: Flavour) -> Vec<&Item> {
        let mut ended: Vec<_> = self.items.iter().filter(|item| item.was_ended_early).collect();
        if flavour == Flavour::OpenSearch {
            ended.sort_by_key(|item| matches!(item.result, Some(Err(_))));
        }
        let mut ended = ended.into_iter();
        let place = |item: &Item| item.was_ended_early.then(|| ended.next()).flatten();
        self.items
            .iter()
            .map(place)
            .zip(&self.items)
            .map(|(moved, own)| moved.unwrap_or(own))
            .collect()
    }
}

impl Item {
    /// What the reply to a single-document call has in common with a bulk item.
    pub fn render_members(&self, out: &mut Vec<u8>) {
        text(out, r#""_index":"#, self.action.index.as_deref());
        if let Some(name) = &self.action.mapping_type {
            text(out, r#","_type":"#, Some(name));
        }
        text(out, r#","_id":"#, self.action.id.as_deref());
        match &self.result {
            Some(Ok(_)) if self.was_ended_early => out.extend_from_slice(
                br#","_version":-3,"result":"noop","_shards":{"total":0,"successful":0,"failed":0}"#,
            ),
            Some(Ok(written)) => {
                number(out, r#","_version":"#, written.version);
                text(out, r#","result":"#, Some(written.result));
                number(
                    out,
                    r#","_shards":{"total":1,"successful":1,"failed":0},"_seq_no":"#,
                    written.seq_no,
                );
                out.extend_from_slice(br#","_primary_term":1"#);
                if self.in_failure_store {
                    out.extend_from_slice(br#","failure_store":"used""#);
                }
            }
            Some(Err(failure)) => {
                number(out, r#","status":"#, failure.status.into());
                out.extend_from_slice(br#","error":"#);
                out.extend_from_slice(failure.object().as_bytes());
            }
            None => {}
        }
    }

    /// Turns a mapping failure into a success in the stream's failure store.
    fn divert(&mut self, stream: &str, catalog: &mut Catalog, settings: &Settings) {
        let Some(Err(failure)) = &self.result else {
            return;
        };
        if failure.status != 400 {
            return;
        }
        let source = super::failure::quoted(&String::from_utf8_lossy(&self.action.source));
        let record =
            format!(r#"{{"document":{{"source":{source}}},"error":{}}}"#, failure.object());
        let Ok(name) = catalog.failure_index(stream, settings) else {
            return;
        };
        let id = catalog.new_id();
        let Some(index) = catalog.indices.get_mut(&name) else {
            return;
        };
        let shard = index.shard_of(&id);
        // The record quotes the mark, which must not fail it a second time.
        let source = record.replace(super::MAPPING_ERROR_MARK, "marked").into();
        self.action = Action {
            op: self.action.op,
            index: Some(name),
            id: Some(id),
            source,
            ..Action::default()
        };
        self.result = Some(write::apply(index, shard, &self.action, settings).map_err(Box::new));
        self.in_failure_store = true;
    }
}

fn text(out: &mut Vec<u8>, prefix: &str, value: Option<&str>) {
    out.extend_from_slice(prefix.as_bytes());
    serde_json::to_writer(out, &value).expect("writing to memory");
}

fn number(out: &mut Vec<u8>, prefix: &str, value: i64) {
    out.extend_from_slice(prefix.as_bytes());
    out.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

/// The concrete index for an action, created if need be.
fn resolve(
    action: &Action,
    catalog: &mut Catalog,
    settings: &Settings,
) -> Result<Arc<str>, Failure> {
    let name = &date_math(action.index.as_deref().unwrap_or_default());
    if action.require_alias && action.op != Op::Delete && catalog.aliased(name).next().is_none() {
        let reason = format!(
            "no such index [{name}] and [require_alias] request flag is [true] and [{name}] is not an alias"
        );
        return Err(Failure::new(404, "index_not_found_exception", reason)
            .with("index", &**name)
            .with("index_uuid", "_na_"));
    }
    let index = match catalog.write_index(name)? {
        Some(_) if catalog.lazy_rollovers.contains(&**name) => {
            catalog.add_backing_index(name, settings)?
        }
        Some(index) => index,
        None if action.op == Op::Delete => return Err(Failure::no_index(name)),
        None => catalog.auto_create(name, settings)?,
    };
    match &catalog.indices[&index].stream {
        Some(stream) if stream == name && action.op != Op::Create => Err(Failure::argument(
            "only write ops with an op_type of create are allowed in data streams",
        )),
        Some(stream) if stream != name && action.op == Op::Create => {
            Err(Failure::argument(format!(
                "index request with op_type=create targeting backing indices is disallowed, target \
             corresponding data stream [{stream}] instead"
            )))
        }
        _ => Ok(index),
    }
}

/// Whatever its processors, a pipeline ends the documents that bear a mark, and passes the rest.
fn run_pipeline(action: &mut Action) -> Option<Result<Written, Box<Failure>>> {
    let bears = |mark: &str| memchr::memmem::find(&action.source, mark.as_bytes()).is_some();
    if bears(PIPELINE_DROP_MARK) {
        action.id.get_or_insert_with(|| "auto-generated".into());
        return Some(Ok(Written { result: "noop", version: -3, seq_no: -2 }));
    }
    let refusal = || {
        let reason = format!("refused {}", String::from_utf8_lossy(&action.source));
        Err(Failure::new(500, "fail_processor_exception", reason).into())
    };
    bears(PIPELINE_FAIL_MARK).then(refusal)
}

/// Whether a pipeline applies. Pipelines have to exist.
fn check_pipelines(action: &Action, index: &Index, catalog: &Catalog) -> Result<bool, Failure> {
    if matches!(action.op, Op::Update | Op::Delete) {
        return Ok(false);
    }
    let first = action.pipeline.as_deref().or(index.setting("index.default_pipeline"));
    let mut any = false;
    for name in first
        .into_iter()
        .chain(index.setting("index.final_pipeline"))
        .filter(|name| *name != "_none")
    {
        if catalog.library.get(Kind::Pipeline, name).is_none() {
            return Err(Failure::argument(format!("pipeline with id [{name}] does not exist")));
        }
        any = true;
    }
    Ok(any)
}

fn time_series_refusal(action: &Action, index: &Index, flavour: Flavour) -> Failure {
    let reason = format!(
        "_id must be unset or set to [{}] but was [{}] because [{}] is in time_series mode",
        index.uuid,
        action.id.as_deref().unwrap_or_default(),
        index.name
    );
    Failure::mapping(flavour, format!("failed to parse: {reason}"))
        .caused_by(Failure::argument(reason))
}

impl Target {
    fn new(index: &Index, state: IndexState, touched: &mut Vec<Arc<str>>) -> Result<Self, Failure> {
        let name = &index.name;
        if state == IndexState::Blocked {
            return Err(Failure::flood_stage(name));
        }
        if state == IndexState::Rejecting {
            return Err(Failure::new(
                429,
                "es_rejected_execution_exception",
                "queue capacity = 10000",
            ));
        }
        if state == IndexState::Unavailable {
            let reason = format!("[{name}][0] primary shard is not active Timeout: [1m]");
            return Err(Failure::new(503, "unavailable_shards_exception", reason));
        }
        let slot = touched.iter().position(|other| other == name).unwrap_or_else(|| {
            touched.push(name.clone());
            touched.len() - 1
        });
        Ok(Self {
            index: name.clone(),
            slot,
            needs_routing: index
                .definition
                .mappings
                .get("_routing")
                .is_some_and(|routing| routing["required"] == true),
            refuses_ids: state == IndexState::RefusesIds,
            append_only: index.setting("index.append_only.enabled") == Some("true"),
            has_pipeline: false,
        })
    }

    /// Why this one item fails. An error fails the whole bulk.
    fn refusal(&self, action: &Action, flavour: Flavour) -> Result<Option<Failure>, Failure> {
        let (index, id) = (&self.index, action.id.as_deref());
        if self.needs_routing && action.routing.is_none() {
            if id.is_none() && flavour == Flavour::OpenSearch {
                return Err(Failure::new(500, "null_pointer_exception", "id must not be null"));
            }
            let reason = format!("routing is required for [{index}]/[{}]", id.unwrap_or("null"));
            return Ok(Some(Failure::new(400, "routing_missing_exception", reason)));
        }
        Ok(match (id, action.op) {
            (Some(""), _) => Some(Failure::argument("if _id is specified it must not be empty")),
            (Some(_), Op::Index | Op::Create) if self.refuses_ids => Some(Failure::argument(
                "Document ID is not supported in create/index operation request",
            )),
            (Some(id), Op::Index) if self.append_only => Some(Failure::new(
                400,
                "validation_exception",
                format!(
                    "Validation Failed: 1: Operation [INDEX] is not allowed with a custom document id {id} as \
                     setting `index.append_only.enabled` is enabled for this index: {index};"
                ),
            )),
            _ => None,
        })
    }
}
