//! `filter_path` and `pretty`, against a plain reference that works on parsed values.

use bulkweir::bulk::{Filter, Shape, Summary};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::json::{self, OPS};
use crate::seeds::{self, one_in, pick};

const NAMES: [&str; 6] = ["status", "error", "errors", "_id", "items", "é\"q"];
const STEPS: [&str; 14] = [
    "*", "*", "**", "**", "index", "status", "error", "_id", "items", "took", "err*", "*s", "*t*s",
    "é\"q",
];

type Path<'a> = Vec<&'a str>;

#[derive(Default)]
struct Reference<'a> {
    included: Vec<Path<'a>>,
    excluded: Vec<Path<'a>>,
}

fn name_matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    name.strip_prefix(start).is_some_and(|tail| {
        (0..=tail.len()).filter_map(|at| tail.get(at..)).any(|tail| name_matches(rest, tail))
    })
}

/// A last `**` stands for at least one name, and any other for any number.
fn matches(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        ([], _) | (_, []) => pattern.is_empty() && path.is_empty(),
        (["**"], _) => true,
        (["**", rest @ ..], [_, deeper @ ..]) => matches(rest, path) || matches(pattern, deeper),
        ([step, rest @ ..], [name, deeper @ ..]) => {
            name_matches(step, name) && matches(rest, deeper)
        }
    }
}

fn may_match_deeper(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        ([], _) => false,
        (_, []) | (["**", ..], _) => true,
        ([step, rest @ ..], [name, deeper @ ..]) => {
            name_matches(step, name) && may_match_deeper(rest, deeper)
        }
    }
}

impl Reference<'_> {
    /// What is left of the value at `path`. Arrays add no name to a path.
    fn filter(&self, path: &[&str], value: &Value) -> Option<Value> {
        let covers = |pattern: &Path| (1..=path.len()).any(|end| matches(pattern, &path[..end]));
        let is_included = self.included.is_empty() || self.included.iter().any(covers);
        if self.excluded.iter().any(covers) {
            return None;
        }
        // The servers drop an empty container only if they have had to look inside it.
        if is_included && !self.excluded.iter().any(|pattern| may_match_deeper(pattern, path)) {
            return Some(value.clone());
        }
        let kept = match value {
            Value::Array(entries) => {
                entries.iter().filter_map(|it| self.filter(path, it)).collect()
            }
            Value::Object(members) => {
                let member = |(name, value): (&String, _)| {
                    Some((name.clone(), self.filter(&[path, &[name]].concat(), value)?))
                };
                Value::Object(members.iter().filter_map(member).collect())
            }
            scalar => return is_included.then(|| scalar.clone()),
        };
        Some(kept).filter(|kept| *kept != json!([]) && *kept != json!({}))
    }
}

/// `depth` is `None` for the compact form.
fn print(value: &Value, depth: Option<usize>) -> String {
    match value {
        Value::Object(members) => {
            print_members(members.iter().map(|(name, it)| (&**name, it)), depth)
        }
        Value::Array(entries) => {
            let inside = depth.map(|depth| depth + 1);
            enclose(["[", "]"], entries.iter().map(|it| print(it, inside)).collect(), depth)
        }
        scalar => scalar.to_string(),
    }
}

fn print_members<'a>(
    members: impl Iterator<Item = (&'a str, &'a Value)>,
    depth: Option<usize>,
) -> String {
    let (colon, inside) = depth.map_or((":", None), |depth| (" : ", Some(depth + 1)));
    let member = |(name, value)| format!("{}{colon}{}", Value::from(name), print(value, inside));
    enclose(["{", "}"], members.map(member).collect(), depth)
}

fn enclose([open, close]: [&str; 2], parts: Vec<String>, depth: Option<usize>) -> String {
    let Some(depth) = depth else { return format!("{open}{}{close}", parts.join(",")) };
    if parts.is_empty() {
        return format!("{open} {close}");
    }
    let indent = "  ".repeat(depth);
    format!("{open}\n{indent}  {}\n{indent}{close}", parts.join(&format!(",\n{indent}  ")))
}

/// The parameter's value, and the same for the reference.
fn filter_path(rng: &mut Rng) -> (String, Reference<'static>) {
    let (mut texts, mut reference) = (Vec::new(), Reference::default());
    for _ in 0..rng.usize(..=3) {
        let mut path = pick(rng, &[&[][..], &["items"], &["items", "*"]]).to_vec();
        path.extend((0..rng.usize(1..=3)).map(|_| pick(rng, &STEPS)));
        let is_excluded = one_in(rng, 3);
        texts.push(format!("{}{}", if is_excluded { "-" } else { "" }, path.join(".")));
        if is_excluded { &mut reference.excluded } else { &mut reference.included }.push(path);
    }
    (texts.join(pick(rng, &[",", ", "])), reference)
}

#[test]
fn a_reply_is_filtered_and_indented_as_the_reference_does() {
    seeds::explore(15_000, |rng, findings| {
        let items: Vec<_> = (0..rng.usize(1..=3))
            .map(|_| json!({pick(rng, &OPS): json::object(rng, &NAMES, 3)}))
            .collect();
        let ingest_took = rng.bool().then(|| rng.i64(0..));
        let summary = Summary { took: rng.i64(0..), ingest_took, errors: rng.bool() };
        let (text, reference) = filter_path(rng);
        let shape = Shape { filter: Filter::parse(&text).unwrap(), pretty: rng.bool() };

        // A returned source keeps the white space that its writer gave it.
        let spacing = (shape.pretty && rng.bool()).then_some(0);
        let given = items.iter().map(|item| print(item, spacing)).collect::<Vec<_>>().join(",");
        let rendered = String::from_utf8(shape.render(&summary, given.as_bytes())).unwrap();

        let count = items.len();
        let fields = [
            ("took", Some(summary.took.into())),
            ("ingest_took", ingest_took.map(Value::from)),
            ("errors", Some(summary.errors.into())),
            ("items", Some(items.into())),
        ];
        let kept: Vec<_> = (fields.into_iter())
            .filter_map(|(name, value)| Some((name, reference.filter(&[name], &value?)?)))
            .collect();
        let members = kept.iter().map(|(name, value)| (*name, value));
        let expected = print_members(members, shape.pretty.then_some(0))
            + if shape.pretty { "\n" } else { "" };
        findings.require(
            "the reply is the reference's, byte for byte",
            rendered == expected,
            || format!("{text} on {given}\n  gives {rendered}\n  not {expected}"),
        );

        let left = kept.last().and_then(|(_, items)| items.as_array()).map_or(0, Vec::len);
        let is_mixed = !reference.included.is_empty() && !reference.excluded.is_empty();
        findings.reach("nothing is left", kept.is_empty());
        findings.reach("some items are dropped whole", (1..count).contains(&left));
        findings.reach("items outlast both kinds of path", is_mixed && left > 0);
    });
}

#[test]
fn damaged_items_are_shaped_without_a_panic() {
    seeds::explore(5_000, |rng, _| {
        let mut items = json::object(rng, &NAMES, 3).to_string().into_bytes();
        json::damage(rng, &mut items);
        let shape =
            Shape { filter: Filter::parse(&filter_path(rng).0).unwrap(), pretty: rng.bool() };
        shape.render(&Summary::default(), &items);
        shape.render_error(&items);
    });
}
