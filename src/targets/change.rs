//! Which forwarded calls invalidate the cached metadata of targets, or cached search results.

use foldhash::HashSet;
use http::Method;
use percent_encoding::percent_decode_str;
use wildmatch::WildMatchPattern;

#[derive(Debug)]
pub struct Change {
    /// `None` if any target may be concerned.
    names: Option<Vec<WildMatchPattern<'*', '\0'>>>,
    /// The concrete indices behind `names`, where those may be aliases.
    indices: HashSet<String>,
    /// They could not be found out.
    has_unknown_indices: bool,
    pub redefines: bool,
    /// Its body, which is not read, may put the new index behind any alias.
    pub creates_index: bool,
    /// It bears only on indices that are yet to be created.
    pub is_template: bool,
    /// It may have changed a template or a pipeline.
    pub changes_templates: bool,
    /// Its names may be aliases, whose indices it then bears on.
    pub takes_aliases: bool,
    pub deletion: Deletion,
}

/// What a call has done to documents.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Deletion {
    None,
    Done,
    /// A task may yet delete the copy that a re-send finds in place.
    Running,
}

impl Change {
    pub fn of(method: &Method, path: &str) -> Option<Self> {
        if !matches!(*method, Method::PUT | Method::POST | Method::DELETE)
            && !path.ends_with("/_refresh")
        {
            return None;
        }
        let mut segments = path.split('/').filter(|segment| !segment.is_empty());
        let (first, second) = (segments.next()?, segments.next());
        let is_delete = method == Method::DELETE;
        let (names, redefines, deletes_documents) = match (first, second) {
            _ if path.contains("/_simulate") => return None,
            ("_data_stream", Some(names)) if is_delete => (Some(names), true, true),
            ("_ingest", Some("pipeline"))
            | ("_index_template" | "_component_template" | "_template" | "_data_stream", _)
            | ("_aliases" | "_alias" | "_settings" | "_mapping", _)
            | (_, Some("_alias" | "_aliases" | "_split" | "_shrink" | "_clone")) => {
                (None, true, false)
            }
            ("_refresh" | "_reindex", None) => (None, false, false),
            ("_snapshot", _) if path.ends_with("/_restore") => (None, true, false),
            (names, Some("_refresh" | "_update_by_query" | "_close" | "_open")) => {
                (Some(names), false, false)
            }
            // A bulk with a type in its path, as on Elasticsearch 7.
            _ if path.ends_with("/_bulk") => (None, false, false),
            (names, Some("_delete_by_query")) => (Some(names), false, true),
            (names, Some("_settings" | "_mapping" | "_mappings" | "_rollover")) => {
                (Some(names), true, false)
            }
            (names, None) if names == "_all" || !names.starts_with('_') => {
                (Some(names), true, is_delete)
            }
            _ => return None,
        };
        let names = names.filter(|names| *names != "_all").map(|names| {
            percent_decode_str(names)
                .decode_utf8_lossy()
                .split(',')
                .map(WildMatchPattern::new)
                .collect()
        });
        let creates_index = method == Method::PUT && second.is_none();
        let is_template = matches!(first, "_index_template" | "_component_template" | "_template");
        let deletion = if deletes_documents { Deletion::Done } else { Deletion::None };
        let changes_templates = is_template || matches!(first, "_ingest" | "_snapshot");
        let takes_aliases = names.is_some() && second.is_some() && first != "_data_stream";
        Some(Self {
            names,
            indices: HashSet::default(),
            has_unknown_indices: false,
            redefines,
            creates_index,
            is_template,
            changes_templates,
            takes_aliases,
            deletion,
        })
    }

    /// `None` if any target may be concerned.
    pub fn names(&self) -> Option<impl Iterator<Item = String>> {
        Some(self.names.as_ref()?.iter().map(WildMatchPattern::pattern))
    }

    pub fn set_indices(&mut self, indices: Option<Vec<String>>) {
        self.has_unknown_indices = indices.is_none();
        self.indices = indices.into_iter().flatten().collect();
    }

    /// Whether it ends all of its caller's remembered ids. A task on an alias whose indices are not
    /// known could delete any re-sent document, and a loss is worse than a duplicate.
    pub fn may_delete_anywhere(&self) -> bool {
        self.has_unknown_indices && self.deletion == Deletion::Running
    }

    pub fn may_have_deleted_from(&self, index: &str) -> bool {
        self.has_unknown_indices || self.concerns(index)
    }

    /// Whether the deletion ends other tenants' remembered ids too. A wildcard matches only what
    /// its caller may delete, so it says little about them, and once a deletion is done a re-send
    /// is stored under its old id as well as under a new one.
    pub fn deletes_for_others(&self, name: &str) -> bool {
        let is_specific = |pattern: &str| match self.deletion {
            Deletion::Running => pattern.contains(|character| character != '*'),
            Deletion::None | Deletion::Done => !pattern.contains('*'),
        };
        let patterns = || self.names.iter().flatten();
        patterns().any(|pattern| pattern.matches(name) && is_specific(&pattern.pattern()))
            || (self.indices.contains(name) && patterns().all(|it| is_specific(&it.pattern())))
    }

    pub fn concerns(&self, name: &str) -> bool {
        self.names.as_ref().is_none_or(|names| names.iter().any(|pattern| pattern.matches(name)))
            || self.indices.contains(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_running_deletion_on_unknown_indices_may_delete_anywhere() {
        let mut change = Change::of(&Method::POST, "/alias/_delete_by_query").unwrap();
        change.set_indices(None);
        assert!(!change.may_delete_anywhere());
        change.deletion = Deletion::Running;
        assert!(change.may_delete_anywhere());
        change.set_indices(Some(vec!["t".into()]));
        assert!(!change.may_delete_anywhere() && change.concerns("t") && !change.concerns("u"));
    }

    #[test]
    fn calls_are_sorted_by_what_they_outdate() {
        let effect = |method, path| {
            Change::of(&method, path)
                .map(|it| (it.concerns("logs-1"), it.redefines, it.deletion != Deletion::None))
        };
        assert_eq!(effect(Method::PUT, "/_ingest/pipeline/p"), Some((true, true, false)));
        assert_eq!(effect(Method::PUT, "/other/_settings"), Some((false, true, false)));
        assert_eq!(effect(Method::DELETE, "/a%2Clogs-*"), Some((true, true, true)));
        assert_eq!(effect(Method::POST, "/_all/_delete_by_query"), Some((true, false, true)));
        for path in ["/logs-1/_search", "/_search", "/logs-1/_doc", "/_ingest/pipeline/p/_simulate"]
        {
            assert_eq!(effect(Method::POST, path), None, "{path}");
        }
    }
}
