//! Where a write to a target may have landed, for finding it again after a rollover.

use std::sync::Arc;

/// With more, the oldest are dropped.
const MAX_NAMES: usize = 8;

/// The default is for a target that is a concrete index, and so cannot roll over.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct WriteIndices {
    names: Option<Arc<[Box<str>]>>,
    /// The target did not exist yet, or was not looked up.
    pub is_incomplete: bool,
}

impl WriteIndices {
    pub const UNKNOWN: Self = Self { names: None, is_incomplete: true };

    /// `names` has the oldest first.
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>, is_incomplete: bool) -> Self {
        let mut kept: Vec<Box<str>> = Vec::new();
        for name in names {
            kept.retain(|it| **it != *name);
            kept.push(name.into());
            kept.drain(..kept.len().saturating_sub(MAX_NAMES));
        }
        Self { names: (!kept.is_empty()).then(|| kept.into()), is_incomplete }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().flat_map(|names| names.iter()).map(|name| &**name)
    }

    pub fn may_roll_over(&self) -> bool {
        self.is_incomplete || self.names.is_some()
    }

    /// Those of two attempts, of which `later` is the second's.
    pub fn and(&self, later: &Self) -> Self {
        match self == later {
            true => self.clone(),
            false => {
                let is_incomplete = self.is_incomplete || later.is_incomplete;
                Self::new(self.names().chain(later.names()), is_incomplete)
            }
        }
    }
}
