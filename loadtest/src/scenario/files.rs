//! Scenarios as TOML: the user's files, and those of `loadtest/scenarios`, which are built in.

use std::fs;
use std::path::Path;

use super::Scenario;
use crate::Error;

macro_rules! built_in {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!("../../scenarios/", $name, ".toml")))),*]
    };
}

/// Names and texts.
pub const BUILT_IN: &[(&str, &str)] = built_in![
    "logstash",
    "crawlers",
    "backfill",
    "storm",
    "id-less",
    "own-ids",
    "upserts",
    "hot-document",
    "data-stream",
    "filter-path",
    "single-documents",
    "searches",
    "tiny-documents",
    "large-documents",
    "large-request",
    "many-credentials",
    "many-indices",
    "mixed-indices",
    "backlog",
];

impl Scenario {
    /// A built-in scenario, or else a file.
    pub fn named(name: &str) -> Result<Self, Error> {
        let text = match BUILT_IN.iter().find(|(known, _)| *known == name) {
            Some((_, text)) => (*text).to_owned(),
            None => fs::read_to_string(name).map_err(|error| {
                Error::Setting(format!(
                    "cannot read scenario {name}: {error}; `bulkweir-loadtest scenarios` lists the built-in ones"
                ))
            })?,
        };
        let refuse = |error: &dyn std::error::Error| Error::Setting(format!("{name}: {error}"));
        let scenario: Self = toml::from_str(&text).map_err(|error| refuse(&error))?;
        scenario.check().map_err(|error| refuse(&error))?;
        let name = Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, ..scenario })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_file_is_built_in_and_valid() {
        let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/scenarios")).unwrap();
        let name =
            |file: fs::DirEntry| Scenario::named(file.path().to_str().unwrap()).unwrap().name;
        let names: BTreeSet<_> = files.flatten().map(name).collect();
        assert_eq!(names, BUILT_IN.iter().map(|(name, _)| name.to_string()).collect());
    }
}
