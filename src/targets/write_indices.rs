//! Where a write to a target may have landed, for finding it again after a rollover.

use std::sync::Arc;

/// With more, the oldest are dropped.
const MAX_NAMES: usize = 8;
/// How many rollovers are looked back over, beyond the indices that are known.
const NEWEST: usize = 3;

/// The default is for a target that is a concrete index, and so cannot roll over.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct WriteIndices {
    names: Option<Arc<[Box<str>]>>,
    /// The target did not exist yet, or was not looked up.
    pub is_incomplete: bool,
    /// What the alias added at the time. Elasticsearch drops that in a rollover.
    pub routing: Option<Arc<str>>,
}

impl WriteIndices {
    pub const UNKNOWN: Self = Self { names: None, is_incomplete: true, routing: None };

    /// `names` has the oldest first.
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>, is_incomplete: bool) -> Self {
        let mut kept: Vec<Box<str>> = Vec::new();
        for name in names {
            kept.retain(|it| **it != *name);
            kept.push(name.into());
            kept.drain(..kept.len().saturating_sub(MAX_NAMES));
        }
        Self { names: (!kept.is_empty()).then(|| kept.into()), is_incomplete, routing: None }
    }

    pub fn with_routing(self, routing: Option<&str>) -> Self {
        Self { routing: routing.map(Into::into), ..self }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().flat_map(|names| names.iter()).map(|name| &**name)
    }

    pub fn may_roll_over(&self) -> bool {
        self.is_incomplete || self.names.is_some()
    }

    /// These, and the newest of those that the target may have written to since. `members` are its
    /// indices now, sorted. A rollover gives an index a name that sorts last.
    pub fn since(&self, members: &[String]) -> Self {
        let oldest = self.names().min().filter(|_| !self.is_incomplete);
        // A rollover can also take the alias from the index before.
        let before = |name: &String| {
            let (stem, number) = name.rsplit_once('-').filter(|_| members.len() == 1)?;
            let number: u32 = number.parse().ok().filter(|it| *it > 1 && number.len() == 6)?;
            Some(format!("{stem}-{:06}", number - 1))
        };
        let before = members.last().and_then(before);
        let newest = before.iter().chain(&members[members.len().saturating_sub(NEWEST)..]);
        let newer = newest.map(String::as_str).filter(|name| Some(*name) > oldest);
        Self::new(self.names().chain(newer), false).with_routing(self.routing.as_deref())
    }

    /// Those of two attempts, of which `later` is the second's.
    pub fn and(&self, later: &Self) -> Self {
        match self == later {
            true => self.clone(),
            false => {
                let is_incomplete = self.is_incomplete || later.is_incomplete;
                let routing = self.routing.as_deref().or(later.routing.as_deref());
                Self::new(self.names().chain(later.names()), is_incomplete).with_routing(routing)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_that_the_cache_has_missed_are_added() {
        let known = WriteIndices::new(["t-000002"], false);
        for (indices, members, expected) in [
            (&known, "t-000001 t-000002", "t-000002"),
            (&known, "t-000001 t-000002 t-000003 t-000004", "t-000002 t-000003 t-000004"),
            (&known, "t-000004", "t-000002 t-000003 t-000004"),
            (&WriteIndices::UNKNOWN, "a b c d", "b c d"),
        ] {
            let members: Vec<_> = members.split(' ').map(String::from).collect();
            assert_eq!(indices.since(&members).names().collect::<Vec<_>>().join(" "), expected);
        }
    }
}
