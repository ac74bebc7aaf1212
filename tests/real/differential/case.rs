//! Reads the tables in `tests/real/cases`. Their format is described in `docs/testing.md`.

use std::io::Read;
use std::path::Path;

use flate2::Compression;
use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};

use crate::roles::Role;
use crate::support::Request;

pub struct Case {
    pub name: String,
    /// What `$I` stands for. Everything the case makes has a name that starts with it.
    pub index: String,
    /// The product or modules without which the case is skipped.
    pub needs: Vec<String>,
    /// What the case and its neighbours log in with, if not as the administrator.
    pub role: Option<Role>,
    pub setup: Vec<Request>,
    pub request: Request,
    /// Recognises the case inside a batch, since the proxy may not change a source.
    pub last_source: Option<String>,
    pub expected: Expectation,
    /// Set where the proxy is meant to differ from the cluster.
    pub refused_by_proxy: Option<Expectation>,
    /// The path or a header is what is wrong, so neighbours cannot use them.
    pub apart: bool,
    pub neighbour_body: String,
    /// The case as its table has it.
    block: String,
}

impl Case {
    /// Whether it cannot run on plain OpenSearch, so that `expected` is another server's answer.
    pub fn is_for_a_secured_server(&self) -> bool {
        self.needs.iter().any(|need| need == "elasticsearch" || need.ends_with("-security"))
    }

    /// The same case for another run, under names that the earlier runs have not used.
    pub fn rerun(&self, run: usize) -> Self {
        let stem = self.index.strip_suffix('0').expect("a first run");
        parse(&self.block, format!("{stem}{run}"))
    }
}

/// Keeps a case honest: with a typo it would still get equal answers, but test something else.
#[derive(Debug, Default)]
pub struct Expectation {
    /// `None` for a connection closed with no reply.
    pub status: Option<u16>,
    pub items: Option<Vec<u64>>,
    pub text: String,
}

pub fn read_table(path: &Path, prefix: &str) -> Vec<Case> {
    let table = std::fs::read_to_string(path).unwrap();
    let blocks = table.split("\ncase ").skip(1).enumerate();
    // Numbers of one width, so that no name is a prefix of another.
    let cases: Vec<_> =
        blocks.map(|(n, block)| parse(block, format!("{prefix}-{n:03}0"))).collect();
    assert!(!cases.is_empty(), "no case in {}", path.display());
    cases
}

fn parse(block: &str, index: String) -> Case {
    let filled = block.replace("$I", &index);
    let (name, directives) = filled.split_once('\n').unwrap();
    // The proxy stops merging a client that keeps sending bad requests, so each case is a new one.
    let mut request = Request::bulk(format!("/{index}/_bulk"), "").header("User-Agent", &index);
    let (mut setup, mut body, mut last_source) = (Vec::new(), Vec::new(), Vec::new());
    let (mut expected, mut refused_by_proxy, mut role) = (None, None, None);
    let (mut apart, mut neighbour_body, mut needs) = (false, String::new(), Vec::new());

    for line in directives.lines() {
        let (directive, rest) = split_word(line);
        match directive {
            "" | "#" => {}
            "needs" => needs.extend(rest.split(' ').map(str::to_owned)),
            "as" => role = Some(rest.parse::<Role>().expect("a role")),
            "setup" => {
                let (method, rest) = split_word(rest);
                let (target, json) = split_word(rest);
                let call = Request::new(method, target).header("Content-Type", "application/json");
                setup.push(call.body(json));
            }
            "POST" | "PUT" | "GET" | "DELETE" => {
                request.method = directive.to_owned();
                request.target = String::from_utf8(unescape(rest)).unwrap();
            }
            "header" => {
                let (name, value) = rest.split_once(": ").unwrap();
                request = request.header(name, value);
            }
            "no-header" => request = request.without_header(rest),
            "|" => {
                let line = unescape(rest);
                body.extend_from_slice(&line);
                if line.starts_with(br#"{"n":"#) {
                    last_source = line;
                }
                body.push(b'\n');
            }
            "json" => {
                request = request.header("Content-Type", "application/json");
                body = unescape(rest);
                last_source.clone_from(&body);
            }
            "cut" => body.truncate(body.len() - rest.parse::<usize>().unwrap()),
            "compress" => body = compress(rest, &body),
            "damage" => {
                let position = body.len() - rest.parse::<usize>().unwrap();
                body[position] ^= 0xff;
            }
            "chunks" => request = request.chunked(rest.parse().unwrap()),
            "apart" => apart = true,
            "neighbour" => {
                neighbour_body += &String::from_utf8(unescape(rest)).unwrap();
                neighbour_body.push('\n');
            }
            "expect" => expected = Some(expectation(&rest.replace(&index, "$I"))),
            "proxy-refuses" => refused_by_proxy = Some(expectation(rest)),
            _ => panic!("case {name}: unknown directive in {line:?}"),
        }
    }
    needs.extend(role.iter().flat_map(|role| role.needs()).map(ToString::to_string));
    Case {
        name: name.to_owned(),
        index,
        needs,
        role,
        setup,
        request: request.body(body),
        last_source: String::from_utf8(last_source).ok().filter(|line| !line.is_empty()),
        expected: expected.unwrap_or_else(|| panic!("case {name} has no expect line")),
        refused_by_proxy,
        apart,
        neighbour_body,
        block: block.to_owned(),
    }
}

fn split_word(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or((text, ""))
}

/// `STATUS [ITEM,STATUSES] text in the reply`, of which the last two are optional.
fn expectation(line: &str) -> Expectation {
    if line == "no reply" {
        return Expectation::default();
    }
    let (status, rest) = split_word(line);
    let (list, after_list) = split_word(rest);
    let items: Option<Vec<u64>> = serde_json::from_str(list).ok();
    Expectation {
        status: Some(status.parse().unwrap()),
        text: if items.is_some() { after_list } else { rest }.to_owned(),
        items,
    }
}

/// Expands `<0D>` to that byte, and `<ab*3>` to `ababab`. Any other `<` is itself.
fn unescape(text: &str) -> Vec<u8> {
    let mut pieces = text.split('<');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        let expanded = piece.split_once('>').and_then(|(escape, rest)| {
            let value = match escape.rsplit_once('*') {
                Some((unit, count)) => unit.repeat(count.parse().ok()?).into_bytes(),
                None => vec![u8::from_str_radix(escape, 16).ok()?],
            };
            Some((value, rest))
        });
        let (value, rest) = expanded.unwrap_or((vec![b'<'], piece));
        bytes.extend(value);
        bytes.extend(rest.as_bytes());
    }
    bytes
}

fn compress(format: &str, plain: &[u8]) -> Vec<u8> {
    let level = Compression::default();
    let mut packed = Vec::new();
    match format {
        "gzip" => GzEncoder::new(plain, level).read_to_end(&mut packed),
        "zlib" => ZlibEncoder::new(plain, level).read_to_end(&mut packed),
        "raw-deflate" => DeflateEncoder::new(plain, level).read_to_end(&mut packed),
        // Two members, as a shipper makes by appending compressed chunks.
        "gzip-twice" => {
            let (front, back) = plain.split_at(plain.len() / 2);
            return [compress("gzip", front), compress("gzip", back)].concat();
        }
        _ => panic!("unknown compression {format:?}"),
    }
    .unwrap();
    packed
}
