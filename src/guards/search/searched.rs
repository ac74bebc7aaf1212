//! What a lease needs of the searched indices, read from the cluster state in bounded memory.

use std::fmt;
use std::time::Duration;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::bulk::read_time_value;

/// With more, the names count as unknown.
const MAX_NAMES: usize = 16_384;
/// The servers allow no longer name.
const MAX_NAME_BYTES: usize = 255;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct State {
    metadata: Metadata,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    indices: Indices,
}

impl State {
    /// Those of the indices and of their aliases. `None` if there are too many to keep.
    pub fn names(&self) -> Option<&[Box<str>]> {
        let names = &self.metadata.indices.names;
        (!names.has_more).then_some(&names.kept)
    }

    /// The longest refresh interval that any of the indices sets.
    pub fn refresh_interval(&self) -> Duration {
        self.metadata.indices.refresh_interval
    }
}

/// All indices, folded into one as they are read.
#[derive(Default)]
struct Indices {
    names: Names,
    refresh_interval: Duration,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Index {
    aliases: Names,
    settings: Settings,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    index: IndexSettings,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct IndexSettings {
    refresh_interval: Box<str>,
}

#[derive(Default)]
struct Names {
    kept: Vec<Box<str>>,
    has_more: bool,
}

impl Names {
    fn push(&mut self, name: Box<str>) {
        self.has_more |= self.kept.len() == MAX_NAMES || name.len() > MAX_NAME_BYTES;
        if !self.has_more {
            self.kept.push(name);
        }
    }
}

impl<'de> Deserialize<'de> for Indices {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Indices {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("indices by name")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut indices: A) -> Result<Self, A::Error> {
        while let Some((name, Index { aliases, settings })) = indices.next_entry()? {
            let interval = read_time_value(&settings.index.refresh_interval).unwrap_or_default();
            self.refresh_interval = self.refresh_interval.max(interval);
            self.names.has_more |= aliases.has_more;
            aliases.kept.into_iter().chain([name]).for_each(|name| self.names.push(name));
        }
        Ok(self)
    }
}

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Names {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of names")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut names: A) -> Result<Self, A::Error> {
        while let Some(name) = names.next_element()? {
            self.push(name);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn too_many_names_count_as_unknown_but_every_interval_is_read() {
        for (aliases, names) in
            [(MAX_NAMES - 2, Some(MAX_NAMES)), (MAX_NAMES - 1, None), (MAX_NAMES + 1, None)]
        {
            let indices = json!({
                "a": {"aliases": vec!["x"; aliases], "state": "open"},
                "b": {"settings": {"index": {"refresh_interval": "30s"}}},
            });
            let state = State::deserialize(json!({"metadata": {"indices": indices}})).unwrap();
            assert_eq!(state.names().map(<[_]>::len), names);
            assert_eq!(state.refresh_interval(), Duration::from_secs(30));
        }
    }
}
