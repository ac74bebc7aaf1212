//! The kinds of value that settings have. Each error says what is allowed.

use std::ffi::OsString;
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use http::HeaderName;
use http::uri::Authority;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tracing::level_filters::LevelFilter;
use wildmatch::WildMatchPattern;

use super::upstream::Hosts;

/// Declares a value that is read the same way from a flag, a variable and the file.
macro_rules! value {
    ($name:ident($inner:ty) $(: $copy:ident)?, $allowed:literal, $parse:expr) => {
        #[derive(Clone, Debug $(, $copy)?)]
        pub struct $name(pub $inner);

        impl FromStr for $name {
            type Err = &'static str;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let parse: fn(&str) -> Option<$inner> = $parse;
                parse(text.trim()).map(Self).ok_or(concat!("expected ", $allowed))
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let text = match toml::Value::deserialize(input)? {
                    toml::Value::String(text) => text,
                    other => other.to_string(),
                };
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

value!(Address(SocketAddr): Copy, "a host and a port, such as 127.0.0.1:9201", |text| {
    text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6)
});
value!(Size(usize): Copy, "a size with its unit, such as 512KiB, 256MiB or 1GiB", |text| {
    // A bare number may be meant as documents.
    text.parse::<ByteSize>()
        .ok()
        .filter(|_| text.ends_with(char::is_alphabetic))?
        .as_u64()
        .try_into()
        .ok()
});
value!(
    Span(Duration): Copy,
    "a time of at most a day, with its unit, such as 500ms, 25s or 10m",
    |text| { humantime::parse_duration(text).ok().filter(|span| span.as_secs() <= 24 * 60 * 60) }
);
value!(Count(usize): Copy, "a whole number from 1 to 1000000", |text| {
    text.parse().ok().filter(|count| (1..=1_000_000).contains(count))
});
value!(Level(LevelFilter): Copy, "off, error, warn, info or debug", |text| {
    let names = ["off", "error", "warn", "info", "debug"];
    text.parse().ok().filter(|_| names.iter().any(|name| text.eq_ignore_ascii_case(name)))
});
value!(Header(HeaderName), "a header name, such as x-trace-id", |text| text.parse().ok());
impl Pattern {
    /// For what is not a name, and so may have commas and brackets.
    pub fn of_any_text(text: &str) -> Result<Self, std::convert::Infallible> {
        Ok(Self(WildMatchPattern::new_case_insensitive(text)))
    }
}

value!(
    Pattern(WildMatchPattern<'*', '\0'>),
    "one name without commas, in which * stands for any text",
    |text| {
        (!text.is_empty() && !text.starts_with('[') && !text.contains(','))
            .then(|| WildMatchPattern::new_case_insensitive(text))
    }
);
value!(
    Allowed(Hosts),
    "a network such as 10.0.0.0/16, or a pattern for host names such as *.es.example",
    Hosts::parse
);
value!(Switch(bool): Copy, "true or false", |text| text.to_lowercase().parse().ok());
value!(HostPort(Authority), "a host and a port, such as bulkweir.example:9201", |text| {
    text.parse().ok().filter(|it: &Authority| it.port().is_some() && !text.contains('@'))
});
value!(Host(Authority), "a host name, with or without a port, such as es.example", |text| {
    text.parse().ok().filter(|it: &Authority| {
        let has_bad_port = it.as_str() != it.host() && it.port().is_none();
        !text.contains('@') && !has_bad_port && it.host().parse::<TlsName>().is_ok()
    })
});
value!(TlsName(ServerName<'static>), "a host name without a port, such as es.example", |text| {
    text.trim_matches(['[', ']']).to_owned().try_into().ok()
});
value!(Service(AwsService): Copy, "es for a domain, or aoss for Serverless", |text| text.parse().ok());
value!(Region(String), "a region, such as eu-west-1", |text| {
    let is_plain = text.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    (is_plain && !text.is_empty()).then(|| text.into())
});
value!(Refusal(http::StatusCode): Copy, "429 or 503", |text| {
    text.parse().ok().filter(|_| matches!(text, "429" | "503"))
});

#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::EnumString, strum::IntoStaticStr)]
pub enum AwsService {
    #[strum(serialize = "es")]
    Managed,
    #[strum(serialize = "aoss")]
    Serverless,
}

/// Text that is never shown.
#[derive(Clone)]
pub struct Hidden(pub String);

impl fmt::Debug for Hidden {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("(hidden)")
    }
}

/// A URL that may hold a password. It is checked later, since clap quotes a value that it refuses.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "String")]
pub struct SecretUrl(pub Hidden);

impl From<String> for SecretUrl {
    fn from(url: String) -> Self {
        Self(Hidden(url))
    }
}

/// A path. Unlike a `PathBuf`, it can be written back even if it is not UTF-8.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct File(pub PathBuf);

impl From<OsString> for File {
    fn from(path: OsString) -> Self {
        Self(path.into())
    }
}

/// Declares how a value is written back as TOML.
macro_rules! shown {
    ($($name:ident: $show:expr;)*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                let show: fn(&Self) -> toml::Value = $show;
                show(self).serialize(out)
            }
        }
    )*};
}

shown! {
    Address: |address| address.0.to_string().into();
    Allowed: |hosts| hosts.0.to_string().into();
    File: |file| file.0.display().to_string().into();
    Host: |host| host.0.as_str().into();
    Region: |region| region.0.as_str().into();
    SecretUrl: |SecretUrl(Hidden(url))| match url.rsplit_once('@') {
        Some((_, address)) => format!("http://(hidden)@{address}").into(),
        None => url.as_str().into(),
    };
    Service: |service| <&str>::from(service.0).into();
    TlsName: |name| name.0.to_str().as_ref().into();
    HostPort: |address| address.0.as_str().into();
    Level: |level| level.0.to_string().into();
    Size: |&Size(bytes)| {
        let rounded = ByteSize(bytes as u64).to_string();
        let is_exact = rounded.parse() == Ok(ByteSize(bytes as u64));
        if is_exact { rounded.replace(".0 ", "") } else { format!("{bytes}B") }.into()
    };
    Count: |count| (count.0 as i64).into();
    Header: |name| name.0.as_str().into();
    Pattern: |pattern| pattern.0.pattern().into();
    Refusal: |status| i64::from(status.0.as_u16()).into();
    Switch: |switch| switch.0.into();
    Span: |span| humantime::format_duration(span.0).to_string().into();
}

/// Lets the file have `key = "a"` as well as `key = ["a", "b"]`.
pub fn one_or_many<'de, D, T>(input: D) -> Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    let values = match toml::Value::deserialize(input)? {
        toml::Value::Array(values) => values,
        one => vec![one],
    };
    let read = |value: toml::Value| {
        T::deserialize(value).map_err(|error| serde::de::Error::custom(error.message()))
    };
    values.into_iter().map(read).collect()
}
