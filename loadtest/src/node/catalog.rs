//! Names: indices, aliases and data streams, and how they come and go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value, json};

use super::failure::Failure;
use super::index::{Index, Shard};
use super::routing::Formula;
use super::templates::{Definition, Library, matches};
use super::{Flavour, Settings, routing};

/// The model has no calendar, so names that carry a date all get this one.
const TODAY: &str = "2027.01.01";
pub(super) const EPOCH_MILLIS: u64 = 1_798_761_600_000;

pub(super) struct Catalog {
    pub indices: BTreeMap<Arc<str>, Index>,
    /// Backing indices, oldest first.
    pub streams: BTreeMap<String, Vec<Arc<str>>>,
    /// The streams whose next write rolls them over.
    pub lazy_rollovers: BTreeSet<String>,
    pub library: Library,
    /// The time of the latest request, on a calendar that begins with the first.
    pub clock: SystemTime,
    /// Of the cluster state.
    pub version: u64,
    began: Option<Instant>,
    rng: fastrand::Rng,
    created: u64,
}

impl Catalog {
    pub fn new(flavour: Flavour, rng: fastrand::Rng) -> Self {
        let library = Library::preinstalled(flavour);
        let (indices, streams, clock) = (BTreeMap::new(), BTreeMap::new(), UNIX_EPOCH);
        let lazy_rollovers = BTreeSet::new();
        Self {
            indices,
            streams,
            lazy_rollovers,
            library,
            clock,
            version: 1,
            began: None,
            rng,
            created: 0,
        }
    }

    pub fn set_clock(&mut self, now: Instant) {
        let running = now.duration_since(*self.began.get_or_insert(now));
        self.clock = UNIX_EPOCH + Duration::from_millis(EPOCH_MILLIS) + running;
    }

    /// Twenty base64url characters, like the servers' own ids.
    pub fn new_id(&mut self) -> String {
        URL_SAFE_NO_PAD.encode(&self.rng.u128(..).to_le_bytes()[..15])
    }

    pub fn aliased(&self, alias: &str) -> impl Iterator<Item = &Index> {
        self.indices.values().filter(move |index| index.definition.aliases.contains_key(alias))
    }

    /// The indices behind a list of names and patterns.
    pub fn expand(&self, expression: &str) -> Vec<&Index> {
        let expression = date_math(expression);
        let named = |index: &&Index| {
            let mut others = index.definition.aliases.keys().chain(&index.stream);
            matches(&expression, &index.name) || others.any(|name| matches(&expression, name))
        };
        self.indices.values().filter(named).collect()
    }

    /// Like `expand`, but a name without a wildcard has to exist.
    pub fn existing(&self, expression: &str) -> Result<Vec<&Index>, Failure> {
        let missing =
            |name: &&str| !name.contains('*') && *name != "_all" && self.expand(name).is_empty();
        match expression.split(',').find(missing) {
            Some(name) => Err(Failure::no_index(&date_math(name))),
            None => Ok(self.expand(expression)),
        }
    }

    /// Where writes to `name` go; `None` if nothing has that name.
    pub fn write_index(&self, name: &str) -> Result<Option<Arc<str>>, Failure> {
        if let Some(index) = self.indices.get(name) {
            return Ok(Some(index.name.clone()));
        }
        if let Some(backing) = self.streams.get(name) {
            return Ok(backing.last().cloned());
        }
        let members: Vec<_> = self.aliased(name).collect();
        let flag = |index: &Index| index.definition.aliases[name]["is_write_index"].as_bool();
        match members.iter().find(|index| flag(index).unwrap_or(members.len() == 1)) {
            Some(index) => Ok(Some(index.name.clone())),
            None if members.is_empty() => Ok(None),
            None => Err(Failure::argument(format!(
                "no write index is defined for alias [{name}]. The write index may be explicitly disabled \
                 using is_write_index=false or the alias points to multiple indices without one being \
                 designated as a write index"
            ))),
        }
    }

    /// Creates what a first write to `name` calls for.
    pub fn auto_create(&mut self, name: &str, settings: &Settings) -> Result<Arc<str>, Failure> {
        if self.library.makes_stream(name) {
            self.add_backing_index(name, settings)
        } else {
            self.create_index(name, &Value::Null, settings)
        }
    }

    pub fn create_index(
        &mut self,
        name: &str,
        body: &Value,
        settings: &Settings,
    ) -> Result<Arc<str>, Failure> {
        let name = &date_math(name);
        check_name(name)?;
        if let Some(index) = self.expand(name).first() {
            let reason = format!("index [{name}/{}] already exists", index.uuid);
            return Err(Failure::new(400, "resource_already_exists_exception", reason)
                .with("index", &**name)
                .with("index_uuid", &*index.uuid));
        }
        if self.library.makes_stream(name) {
            return Err(Failure::argument(format!(
                "cannot create index with name [{name}], because it matches with a template that creates \
                 data streams only, use create data stream api instead"
            )));
        }
        let mut definition = self.library.definition_for(name);
        definition.add(body);
        self.insert(name, definition, None, settings)
    }

    /// Starts the data stream, or rolls it over.
    pub fn add_backing_index(
        &mut self,
        stream: &str,
        settings: &Settings,
    ) -> Result<Arc<str>, Failure> {
        check_name(stream)?;
        self.lazy_rollovers.remove(stream);
        let generation = self.streams.get(stream).map_or(0, Vec::len) + 1;
        let name = match settings.flavour {
            Flavour::Elasticsearch => format!(".ds-{stream}-{TODAY}-{generation:06}"),
            Flavour::OpenSearch => format!(".ds-{stream}-{generation:06}"),
        };
        let mut definition = self.library.definition_for(stream);
        definition.add_settings("hidden", &json!(true));
        let name = self.insert(&name, definition, Some(stream.to_owned()), settings)?;
        self.streams.entry(stream.to_owned()).or_default().push(name.clone());
        Ok(name)
    }

    /// The index that takes the documents which `stream` cannot.
    pub fn failure_index(
        &mut self,
        stream: &str,
        settings: &Settings,
    ) -> Result<Arc<str>, Failure> {
        let name = failure_index_name(stream);
        match self.indices.get(&*name) {
            Some(index) => Ok(index.name.clone()),
            None => self.insert(&name, Definition::default(), None, settings),
        }
    }

    /// Returns the old and the new write index.
    pub fn roll_over(&mut self, name: &str, settings: &Settings) -> Result<[Arc<str>; 2], Failure> {
        let old = self.write_index(name)?.filter(|index| **index != *name);
        let old = old
            .ok_or_else(|| Failure::argument(format!("rollover target [{name}] does not exist")))?;
        let new = if self.streams.contains_key(name) {
            self.add_backing_index(name, settings)?
        } else {
            let numbered =
                old.rsplit_once('-').and_then(|(stem, n)| Some((stem, n.parse::<u32>().ok()?)));
            let (stem, number) = numbered.ok_or_else(|| {
                Failure::argument(format!("index name [{old}] does not match pattern '^.*-\\d+$'"))
            })?;
            let body = json!({"aliases": {name: {"is_write_index": true}}});
            self.create_index(&format!("{stem}-{:06}", u64::from(number) + 1), &body, settings)?
        };
        if let Some(index) = self.indices.get_mut(&old) {
            index.rolled_over = Some(name.to_owned());
            if let Some(alias) = index.definition.aliases.get_mut(name) {
                *alias = json!({"is_write_index": false});
            }
        }
        Ok([old, new])
    }

    pub fn delete(&mut self, expression: &str) -> Result<(), Failure> {
        let names: Vec<_> =
            self.existing(expression)?.iter().map(|index| index.name.clone()).collect();
        self.indices.retain(|name, _| !names.contains(name));
        self.streams.retain(|stream, backing| {
            if backing.last().is_some_and(|last| names.contains(last)) {
                self.indices.remove(&*failure_index_name(stream));
                self.indices.retain(|name, _| !backing.contains(name));
                return false;
            }
            true
        });
        Ok(())
    }

    fn insert(
        &mut self,
        name: &str,
        mut definition: Definition,
        stream: Option<String>,
        settings: &Settings,
    ) -> Result<Arc<str>, Failure> {
        let number = |setting: &str, default: u32| match definition.settings.get(setting) {
            None => Ok(default),
            Some(value) => value
                .as_str()
                .and_then(|text| text.parse().ok())
                .filter(|n| (1..=1 << 16).contains(n))
                .ok_or_else(|| {
                    Failure::argument(format!(
                        "Failed to parse value [{value}] for setting [{setting}]"
                    ))
                }),
        };
        let shards = number("index.number_of_shards", settings.default_shards.max(1))?;
        let routing_shards =
            number("index.number_of_routing_shards", routing::routing_shards(shards))?;
        if routing_shards % shards != 0 {
            return Err(Failure::argument(format!(
                "the number of source shards [{shards}] must be a factor of [{routing_shards}]"
            )));
        }
        self.created += 1;
        self.version += 1;
        let uuid = self.new_id() + "_w";
        let version = match (settings.flavour, settings.routing) {
            (Flavour::OpenSearch, _) => 137_267_827,
            (Flavour::Elasticsearch, Formula::Scaled) => 9_033_000,
            (Flavour::Elasticsearch, Formula::Modulo) => 9_111_000,
        };
        definition.settings.entry("index.number_of_replicas").or_insert("1".into());
        definition.add_settings(
            "",
            &json!({"number_of_shards": shards, "provided_name": name, "uuid": uuid,
                "creation_date": EPOCH_MILLIS + self.created, "version.created": version}),
        );
        let name = Arc::<str>::from(name);
        let shards = (0..shards).map(|_| Shard::default()).collect();
        let formula = settings.routing;
        let index = Index {
            name: name.clone(),
            uuid,
            definition,
            stream,
            rolled_over: None,
            formula,
            routing_shards,
            shards,
        };
        self.indices.insert(name.clone(), index);
        Ok(name)
    }
}

fn failure_index_name(stream: &str) -> String {
    format!(".fs-{stream}-{TODAY}-000001")
}

/// Resolves `<name-{now/d}>`. Rounding, offsets and formats are ignored.
pub(super) fn date_math(name: &str) -> String {
    let resolved = || {
        let inner = name.strip_prefix('<')?.strip_suffix('>')?;
        Some(format!("{}{TODAY}{}", inner.split_once("{now")?.0, inner.rsplit_once('}')?.1))
    };
    resolved().unwrap_or_else(|| name.to_owned())
}

fn check_name(name: &str) -> Result<(), Failure> {
    let problem = if name.is_empty() {
        "must not be empty"
    } else if name.contains([' ', '"', '*', '\\', '<', '|', ',', '>', '/', '?']) {
        r#"must not contain the following characters [ , ", *, \, <, |, ,, >, /, ?]"#
    } else if name.starts_with(['_', '-', '+']) {
        "must not start with '_', '-', or '+'"
    } else if name.chars().any(char::is_uppercase) {
        "must be lowercase"
    } else {
        return Ok(());
    };
    Err(Failure::new(
        400,
        "invalid_index_name_exception",
        format!("Invalid index name [{name}], {problem}"),
    )
    .with("index", name)
    .with("index_uuid", "_na_"))
}
