//! Checks the rules of `docs/architecture.md` on which file may import which.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A module's path from the crate's root, such as `["engine", "retry"]`.
type Module = Vec<String>;

/// The library's files, without their comments and their unit tests.
fn sources(directory: &Path, module: &[String], found: &mut BTreeMap<Module, String>) {
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let child = [module, std::slice::from_ref(&name)].concat();
        if path.is_dir() {
            sources(&path, &child, found);
        } else if path.extension().is_some_and(|it| it == "rs") && name != "main" && name != "tests"
        {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]").next().unwrap().lines();
            let code: Vec<_> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
            let is_root = name == "mod" || name == "lib";
            found.insert(if is_root { module.to_vec() } else { child }, code.join("\n"));
        }
    }
}

fn library() -> BTreeMap<Module, String> {
    let mut found = BTreeMap::new();
    sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &[], &mut found);
    found
}

/// Every pair of a file and another that it names in a path. A re-export counts as an import.
fn imports() -> BTreeSet<(Module, Module)> {
    let library = library();
    let mut pairs = BTreeSet::new();
    for (module, code) in &library {
        for path in code.split(|c: char| !(c.is_alphanumeric() || c == '_' || c == ':')) {
            let mut named = module.clone();
            let first = path.split("::").next().unwrap();
            let is_child = library.contains_key(&[&module[..], &[first.to_owned()]].concat());
            if !(path.contains("::") && (is_child || ["crate", "super", "self"].contains(&first))) {
                continue;
            }
            for part in path.split("::") {
                match part {
                    "crate" => named.clear(),
                    "super" => _ = named.pop(),
                    "self" => {}
                    part => named.push(part.into()),
                }
            }
            while !library.contains_key(&named) {
                named.pop();
            }
            pairs.extend((named != *module).then(|| (module.clone(), named)));
        }
    }
    pairs
}

/// The other top-level modules that import from `name`. The crate's root is the empty name.
fn importers_of(name: &str) -> Vec<String> {
    let top = |module: &Module| module.first().cloned().unwrap_or_default();
    let pairs = imports().into_iter().filter(|(from, to)| top(to) == name && top(from) != name);
    pairs.map(|(from, _)| top(&from)).collect::<BTreeSet<_>>().into_iter().collect()
}

#[test]
fn only_ingest_imports_the_engine() {
    assert_eq!(importers_of("engine"), ["ingest"]);
}

#[test]
fn only_the_root_imports_observe() {
    assert_eq!(importers_of("observe"), [""]);
}

#[test]
fn one_file_implements_the_engine() {
    let implements = |line: &str| line.starts_with("impl") && line.contains(" Engine<");
    let files = library().into_iter().filter(|(_, code)| code.lines().any(implements));
    assert_eq!(files.map(|(module, _)| module).collect::<Vec<_>>(), [["engine"]]);
}

#[test]
fn no_file_imports_itself_through_others() {
    let mut pairs = imports();
    // An import of a file that imports nothing is in no cycle. What cannot be peeled off so is.
    loop {
        let (importers, imported): (BTreeSet<_>, BTreeSet<_>) = pairs.iter().cloned().unzip();
        let before = pairs.len();
        pairs.retain(|(from, to)| importers.contains(to) && imported.contains(from));
        if pairs.len() == before {
            break;
        }
    }
    let mutual = pairs.iter().filter(|(from, to)| pairs.contains(&(to.clone(), from.clone())));
    let show = |(from, to): &(Module, Module)| format!("{} -> {}", from.join("::"), to.join("::"));
    assert_eq!(mutual.map(show).collect::<Vec<_>>(), [""; 0], "these import each other");
    assert!(
        pairs.is_empty(),
        "a longer cycle is among {:#?}",
        pairs.iter().map(show).collect::<Vec<_>>()
    );
}
