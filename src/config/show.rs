//! The settings as they take effect, as a settings file. It holds no secret.

use bytesize::ByteSize;
use toml::{Table, Value};

use super::Settings;
use super::keys::Login;

impl Settings {
    /// Those that only a restart changes.
    pub fn fixed(&self) -> Table {
        let size = |bytes: usize| {
            let rounded = ByteSize(bytes as u64).to_string();
            let is_exact = rounded.parse() == Ok(ByteSize(bytes as u64));
            Value::from(if is_exact { rounded.replace(".0 ", "") } else { format!("{bytes}B") })
        };
        let time = |time| Value::from(humantime::format_duration(time).to_string());
        let count = |count: &usize| Value::from(*count as i64);
        let nodes: Vec<_> = self.nodes.iter().map(ToString::to_string).collect();
        let mut entries = vec![
            ("listen", self.listen.to_string().into()),
            ("admin", self.admin.to_string().into()),
            ("upstream", nodes.into()),
            ("upstream_gzip", self.upstream_gzip.into()),
            ("upstream_cert_always", self.always_shows_certificate.into()),
            ("lend_credentials", self.lends_credentials.into()),
            ("memory", size(self.request_memory + self.limits.resend_bytes)),
            ("batch_size", size(*self.limits.batch_bytes.end())),
            ("min_in_flight", count(self.limits.in_flight.start())),
            ("max_in_flight", count(self.limits.in_flight.end())),
            ("attempt_timeout", time(self.attempt_timeout)),
            ("poll_interval", time(self.poll_interval.unwrap_or_default())),
            ("max_connections", count(&self.max_connections)),
            ("max_header_size", size(self.max_head_bytes)),
            ("threads", count(&self.threads)),
            ("log", self.log.to_string().into()),
        ];
        entries.extend(self.advertise.as_ref().map(|it| ("advertise", it.as_str().into())));
        entries
            .extend(self.keys.files().map(|it| (it.setting, it.path.display().to_string().into())));
        if let Some(Login::Password { username, .. }) = &self.keys.login {
            entries.push(("username", username.as_str().into()));
        }
        entries.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    pub fn to_toml(&self) -> String {
        let mut table = self.fixed();
        table.extend(Table::try_from(&*self.rules).unwrap_or_default());
        table.to_string()
    }
}
