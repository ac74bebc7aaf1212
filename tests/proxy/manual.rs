//! The settings, their full sample and their page in the manual stay in step.

use std::collections::BTreeSet;

use bulkweir::config::{Layer, Settings};

const SAMPLE: &str = include_str!("../../config/bulkweir.toml");
const MANUAL: &str = include_str!("../../docs/settings.md");

/// The keys that `section` of the file may have, from the error for one that it may not.
fn keys_of(section: &str) -> BTreeSet<String> {
    let error = toml::from_str::<Layer>(&format!("{section}\nnone = 1")).unwrap_err();
    error.message().split('`').skip(3).step_by(2).map(String::from).collect()
}

#[test]
fn every_key_is_in_the_sample_and_the_manual_and_no_other() {
    let sections: Vec<_> =
        SAMPLE.lines().filter_map(|line| line.strip_prefix("# [[")?.strip_suffix("]]")).collect();
    let mut keys = keys_of("");
    for section in sections {
        keys.remove(section);
        keys.extend(keys_of(&format!("[[{section}]]")));
    }
    assert!(keys.contains("listen") && keys.contains("rate"), "{keys:?}");

    let in_sample =
        SAMPLE.lines().filter_map(|line| line.trim_start_matches("# ").split_once(" = "));
    assert_eq!(in_sample.map(|(key, _)| key.into()).collect::<BTreeSet<String>>(), keys);
    let first_cells =
        MANUAL.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    let in_manual =
        first_cells.flat_map(|cell| cell.split('`').step_by(2)).filter(|it| !it.is_empty());
    assert_eq!(in_manual.map(String::from).collect::<BTreeSet<_>>(), keys);
}

#[test]
fn the_sample_has_the_defaults_and_its_examples_are_valid() {
    let effect = |layer| Settings::from_layer(layer).unwrap().to_toml();
    assert_eq!(effect(toml::from_str(SAMPLE).unwrap()), effect(Layer::default()));
    let is_example = |line: &&str| line.contains(" = ") || line.starts_with("# [[");
    let examples = SAMPLE.lines().filter(is_example).map(|line| line.trim_start_matches("# "));
    toml::from_str::<Layer>(&examples.collect::<Vec<_>>().join("\n")).unwrap();
}
