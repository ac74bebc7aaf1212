//! `bulkweir check`: says what the settings come to, and what the proxy would find. It only reads.

use std::io::Write;
use std::time::Duration;

use http::StatusCode;
use serde_json::Value;

use crate::bulk::CallError;
use crate::config::{Login, NodeUrl, Secret, Settings, SpoolMode, Upstream};
use crate::keys::Keys;
use crate::memory::Memory;
use crate::metadata::{Api, Lookup, QUEUES, Sources, TASKS, TargetMetadata, VERSION, WRITES};
use crate::targets::Takes;
use crate::transport::{Call, SignatureRefusal, Transport};

const TIMEOUT: Duration = Duration::from_secs(10);

/// A call that needs a privilege, what it reads, and what follows from its refusal.
type Privilege = (&'static str, &'static str, &'static str);

const PRIVILEGES: [Privilege; 5] = [
    (
        VERSION,
        "the cluster state",
        "Documents then get ids only where it may read the index and its pipelines, and a change \
         takes longer to be noticed. Grant the cluster privilege `monitor` (on OpenSearch, \
         `cluster_monitor`).",
    ),
    (
        "/_ingest/pipeline/bulkweir-check",
        "ingest pipelines",
        "They are read from the cluster state instead, so on a busy cluster a change takes up to 5 \
         minutes to be noticed. The cluster privilege `read_pipeline` avoids that.",
    ),
    (
        QUEUES,
        "the nodes' queues",
        "The dashboard goes without them. They need the cluster privilege `monitor`.",
    ),
    (
        WRITES,
        "the indices' statistics",
        "Writes that bypass the proxy are not estimated. That needs the index privilege `monitor`.",
    ),
    (
        TASKS,
        "the running tasks",
        "Detached by-query tasks cannot be followed. That needs the cluster privilege `monitor`.",
    ),
];

/// What to print. An error is a problem that would keep the proxy from working.
type Finding<T = String> = Result<T, String>;

/// Tells whether the proxy could work with these settings.
pub async fn check(
    settings: &Settings,
    indices: &[String],
    mut out: impl Write,
) -> anyhow::Result<bool> {
    let keys = Keys::read(settings)?;
    writeln!(out, "# The settings, as they take effect\n\n{}", settings.to_toml())?;
    writeln!(out, "# What was found\n\n{}", describe_credentials(settings))?;
    let mut is_usable = true;
    let mut report = |finding: Finding| {
        is_usable &= finding.is_ok();
        writeln!(out, "{}", finding.unwrap_or_else(|problem| format!("PROBLEM: {problem}")))
    };
    for warning in &settings.gateways.proxies.warnings {
        report(Ok(format!("{warning}.")))?;
    }
    for pattern in settings.rules.with_content_ids() {
        report(Ok(format!(
            "{pattern:?} gets ids from content: identical documents become one, even if they are \
             sent on purpose."
        )))?;
    }
    for (pattern, mode) in settings.rules.spooled() {
        let when = if mode == SpoolMode::Fallback { " once a hold has run out" } else { "" };
        report(Ok(format!(
            "{:?} is spooled{when}: a success then means that the write is on this disk, and not that \
             the cluster has stored it.",
            pattern.0.pattern()
        )))?;
    }
    let mut usable = None;
    let mut clusters = Vec::new();
    for node in &settings.upstream.nodes {
        let upstream = Upstream { nodes: vec![node.clone()], discover: Vec::new() };
        let alone = Settings { upstream, ..settings.clone() };
        let memory = Memory::new(settings.request_memory);
        let transport = Transport::new(&alone, &keys, settings.max_connections, memory);
        let greeting = greet(settings, node, &transport).await;
        if let Ok((_, Some(root))) = &greeting {
            clusters.extend(root["cluster_uuid"].as_str().map(String::from));
            usable = Some(transport);
        }
        let proxy = settings.gateways.proxy_to(node);
        let way = proxy.map(|it| format!(" It is reached through the forward proxy {it}."));
        report(greeting.map(|(text, _)| format!("{node} {text}.{}", way.unwrap_or_default())))?;
    }
    if clusters.iter().any(|it| *it != clusters[0]) {
        report(Err("The nodes belong to different clusters.".into()))?;
    }
    if let Some(transport) = usable {
        for privilege in PRIVILEGES {
            report(try_privilege(&transport, privilege).await)?;
        }
        report(Ok("The right to write was not tried.".into()))?;
        for index in indices {
            report(resolve(settings, &transport, index).await)?;
        }
    }
    Ok(is_usable)
}

fn describe_credentials(settings: &Settings) -> String {
    let lends = settings.lends_credentials;
    let lending = if lends { "lent" } else { "not lent" };
    if let Some(scope) = &settings.keys.signing {
        return format!(
            "Look-ups are signed for {} in {}, with AWS credentials from the standard chain. \
             They are {lending} to clients that send none.",
            <&str>::from(scope.service),
            scope.region
        );
    }
    let Some(login) = &settings.keys.login else {
        let certificate = match settings.keys.towards_cluster {
            None => "",
            Some(_) if lends => " Its certificate is lent to clients that send none.",
            Some(_) => " It has a certificate, so it refuses clients that send none.",
        };
        return format!(
            "The proxy has no user or API key, so look-ups use each client's.{certificate}"
        );
    };
    let kind = if matches!(login, Login::ApiKey(_)) { "API key" } else { "password" };
    let source = match login.secret() {
        Secret::File(file) => format!("`{}`", file.setting),
        Secret::Variable(name, _) => (*name).into(),
    };
    format!(
        "The {kind} from {source} is used for look-ups, and is {lending} to clients that send none."
    )
}

/// What the node is or does, and its root document if further calls are worth making.
async fn greet(
    settings: &Settings,
    node: &NodeUrl,
    transport: &Transport,
) -> Finding<(String, Option<Value>)> {
    let reply = transport.fetch(Call::own("/"), TIMEOUT).await.map_err(|error| {
        let text = error.to_string();
        let hint = match node.is_https() {
            true if text.contains("UnknownIssuer") => " Set `ca_file` to the cluster's CA.",
            true if text.contains("InvalidContentType") => " Does it expect http://?",
            false if matches!(error, CallError::MaybeSent(_)) => " Does it expect https://?",
            _ => "",
        };
        format!("{text}.{hint}")
    })?;
    if reply.status == StatusCode::FORBIDDEN
        && settings.keys.signing.is_some()
        && let Some(refusal) = SignatureRefusal::of(&reply.body)
    {
        return Err(format!("{node} refuses the proxy's signature. {}", refusal.remedy()));
    }
    let root: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    let text = |value: &Value| value.as_str().map(|it| it.escape_debug().to_string());
    match (reply.status, text(&root["version"]["number"])) {
        (StatusCode::OK, Some(version)) => {
            let is_opensearch = root["version"]["distribution"] == "opensearch"
                || root["tagline"].as_str().is_some_and(|it| it.contains("OpenSearch"));
            let product = if is_opensearch { "OpenSearch" } else { "Elasticsearch" };
            let cluster = text(&root["cluster_name"]).unwrap_or_default();
            Ok((format!("is {product} {version}, in the cluster \"{cluster}\""), Some(root)))
        }
        (StatusCode::NOT_FOUND, _) if settings.keys.is_amazon_serverless() => {
            Ok(("answers as Amazon's Serverless does, which shows no version".into(), Some(root)))
        }
        (StatusCode::FORBIDDEN, _) => {
            Ok(("answers, but does not let these credentials read its version".into(), Some(root)))
        }
        (StatusCode::UNAUTHORIZED, _) if !settings.keys.has_login() => {
            let text = "answers, and wants credentials, so nothing more was checked. To check a \
                shipper's, set BULKWEIR_USERNAME and BULKWEIR_PASSWORD, or BULKWEIR_API_KEY";
            Ok((text.into(), None))
        }
        (StatusCode::UNAUTHORIZED, _) => Err(format!("{node} refuses the proxy's credentials.")),
        (status, _) => {
            Err(format!("{node} answers {status}, and not as Elasticsearch or OpenSearch would."))
        }
    }
}

async fn try_privilege(transport: &Transport, (path, what, consequence): Privilege) -> Finding {
    match transport.fetch(Call::own(path), TIMEOUT).await.map(|reply| reply.status) {
        Ok(StatusCode::OK | StatusCode::NOT_FOUND) => Ok(format!("It may read {what}.")),
        Ok(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
            Ok(format!("Missing privilege: it may not read {what}. {consequence}"))
        }
        Ok(StatusCode::GONE) => Ok(format!("The cluster does not offer {what}, as on Serverless.")),
        Ok(status) => Ok(format!("Reading {what} gave {status}.")),
        Err(error) => Err(format!("Reading {what} failed: {error}.")),
    }
}

async fn resolve(settings: &Settings, transport: &Transport, name: &str) -> Finding {
    let is_date_math = name.starts_with('<') && name.ends_with('>');
    if !is_date_math && name.contains([' ', '"', '*', '\\', '<', '|', ',', '>', '/', '?', '#']) {
        return Err(format!("{name:?} is not the name of one index, alias or data stream."));
    }
    let (sources, rules) = (Sources::default(), &settings.rules);
    let lookup = Lookup::new(Api::new(transport, None), &sources);
    let Ok(metadata) = lookup.resolve(name, None, rules.ids(name), |_| true).await else {
        return Err(format!("The cluster did not answer the look-up of {name:?}."));
    };
    let id_policy = match &metadata.id_policy {
        Ok(it) if it.is_from_content => {
            "gets ids from content, so a replay into the same index makes no \
            second copy. Identical documents become one, even if they are sent on purpose"
                .into()
        }
        Ok(it) if it.takes == Takes::IdsOnCreate => {
            "is append-only, so only `create` actions are protected from duplicates".into()
        }
        Ok(_) => "is protected: documents without ids get one, so no retry duplicates them".into(),
        Err(cause) => {
            format!("is not protected from duplicates: {cause}. Remedy: {}", cause.remedy())
        }
    };
    let is_steered =
        metadata.indices.iter().any(|it| rules.is_steered(it)) || rules.is_steered(name);
    Ok(format!("\n{name:?} {id_policy}.\n{}", describe_steering(&metadata, is_steered)))
}

fn describe_steering(metadata: &TargetMetadata, is_steered: bool) -> String {
    let Ok(id_policy) = &metadata.id_policy else {
        return "It cannot be steered, since that needs ids from the proxy.".into();
    };
    match (id_policy.shards.as_ref().map(|map| map.shards()), &metadata.unsteered) {
        _ if id_policy.is_from_content => "It cannot be steered, since its ids are fixed.".into(),
        (_, Some(cause)) => format!("It cannot be steered: {cause}."),
        (None, _) if metadata.indices.is_empty() => {
            "It does not exist yet, so its template was read. It can be steered once it exists."
                .into()
        }
        (None, _) => "It has one shard, so steering would save nothing.".into(),
        (Some(shards), _) => format!(
            "It has {shards} shards, so a batch costs up to {shards} queue entries and fsyncs. {}",
            match is_steered {
                true => "It is steered, which cuts that to one for documents without ids.",
                false =>
                    "--steer would cut that to one for documents without ids, at some cost to \
                    the accuracy of `terms` aggregations.",
            }
        ),
    }
}
