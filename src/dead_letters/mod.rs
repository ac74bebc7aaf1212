//! `bulkweir dead-letters`. The commands use the files, and never the running proxy.

mod edited;
mod filter;
mod replay;

use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use clap::{ArgMatches, Args, Subcommand};
use foldhash::HashSet;

use self::filter::{Filter, allows, may_be_unauthorised};
use self::replay::{Replay, Resend};
use crate::config::{ConfigError, File, Layer, Pattern, Settings};
use crate::keys::Keys;
use crate::memory::Memory;
use crate::signals::stop_on_signals;
use crate::spool::salvage;
use crate::store::{DeadLetters, DirectoryError, Letter, Line};
use crate::transport::Transport;

#[derive(Subcommand)]
pub enum Command {
    /// Print them, one JSON object on a line
    List {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        filter: Filter,
    },
    /// Send them to the cluster again, and remove those that it stores
    ///
    /// It goes to the cluster that the proxy last used, with the proxy's own login. The settings of
    /// `serve` override either.
    Replay {
        /// Send these instead: what `list` has printed, perhaps edited; - for standard input
        file: Option<PathBuf>,
        /// Also send what its client had no right to write, or was never seen to have
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        flags: Box<Layer>,
    },
    /// Remove them
    Purge {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        filter: Filter,
    },
    /// Make dead letters of what is still in the spool, while the proxy is stopped
    Salvage {
        #[command(flatten)]
        place: Place,
        /// Only what is for these indices; may be repeated
        #[arg(long = "index", value_name = "PATTERN", value_delimiter = ',')]
        indices: Vec<Pattern>,
        /// Only what is of these users or key ids; may be repeated
        #[arg(long = "user", value_name = "PATTERN", value_parser = Pattern::of_any_text)]
        users: Vec<Pattern>,
    },
}

// The two settings of `Layer` that say where the letters are.
#[derive(Args)]
pub struct Place {
    /// The proxy's data directory
    #[arg(long, value_name = "DIR")]
    data_dir: Option<File>,
    /// The proxy's settings file, if that names it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Command {
    /// `flags` are those of the innermost command. Tells whether all went well.
    pub async fn run(
        self,
        flags: &ArgMatches,
        variables: &[(String, String)],
        out: impl Write,
    ) -> anyhow::Result<bool> {
        let set_flags = |layer: &mut Layer| match &self {
            Self::Replay { .. } => layer.set_flags(flags),
            Self::List { place, .. } | Self::Purge { place, .. } | Self::Salvage { place, .. } => {
                layer.data_dir = place.data_dir.clone().or(layer.data_dir.take());
                layer.config = place.config.clone().or(layer.config.take());
            }
        };
        let directory = Layer::load(set_flags, variables, None)?;
        let cause = "expected the proxy's data directory".into();
        let directory = directory.data_dir.ok_or(ConfigError::Value { name: "data_dir", cause })?.0;
        let letters = DeadLetters::open_existing(&directory)
            .map_err(|cause| anyhow!("cannot use {directory:?}: {cause}"))?;
        match &self {
            Self::List { filter, .. } => list(&letters, filter, out),
            Self::Replay { file, filter, force, .. } => {
                let cluster = Some(letters.cluster_path()).filter(|it| it.exists());
                let settings =
                    Settings::from_layer(Layer::load(set_flags, variables, cluster.as_deref())?)?;
                replay(
                    &letters,
                    file.as_deref(),
                    filter,
                    |it| *force || !may_be_unauthorised(it),
                    &settings,
                )
                .await
            }
            Self::Purge { filter, .. } => purge(&letters, filter),
            Self::Salvage { indices, users, .. } => {
                match salvage(&directory, |it| {
                    allows(indices, &it.target)
                        && allows(users, it.user.as_deref().unwrap_or_default())
                }) {
                    Err(DirectoryError::Locked) => bail!("the proxy is running: stop it first"),
                    count => eprintln!("{} taken out of the spool", count?),
                }
                Ok(true)
            }
        }
    }
}

/// The stored letters that `filter` chooses, each once. It counts the damaged lines in `damaged`.
fn chosen<'a>(
    letters: &DeadLetters,
    filter: &'a Filter,
    damaged: &'a mut usize,
) -> io::Result<impl Iterator<Item = io::Result<Letter>> + use<'a>> {
    let mut seen = HashSet::default();
    Ok(letters.read()?.filter_map(move |line| match line {
        Ok(Line::Letter(letter)) => {
            (filter.matches(&letter) && seen.insert(letter.id.clone())).then_some(Ok(*letter))
        }
        Ok(Line::Damaged) => {
            *damaged += 1;
            None
        }
        Err(error) => Some(Err(error)),
    }))
}

fn report_damage(letters: &DeadLetters, damaged: usize) {
    if damaged > 0 {
        eprintln!(
            "warning: {damaged} of the lines in {:?} are damaged, and were left out",
            letters.path()
        );
    }
}

fn list(letters: &DeadLetters, filter: &Filter, out: impl Write) -> anyhow::Result<bool> {
    let (mut out, mut damaged) = (BufWriter::new(out), 0);
    let print = |letter: io::Result<Letter>| writeln!(out, "{}", serde_json::to_string(&letter?)?);
    let printed = chosen(letters, filter, &mut damaged)?.try_for_each(print);
    match printed.and_then(|()| out.flush()) {
        // Its reader has all that it wants, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        result => result?,
    }
    report_damage(letters, damaged);
    Ok(true)
}

fn purge(letters: &DeadLetters, filter: &Filter) -> anyhow::Result<bool> {
    let mut purged = HashSet::default();
    letters.remove(|line| match line {
        Line::Letter(letter) if filter.matches(letter) => {
            purged.insert(letter.id.clone());
            true
        }
        Line::Letter(_) => false,
        Line::Damaged => filter.is_empty(),
    })?;
    eprintln!("{} purged", purged.len());
    Ok(true)
}

async fn replay(
    letters: &DeadLetters,
    file: Option<&Path>,
    filter: &Filter,
    may_send: impl Fn(&Letter) -> bool,
    settings: &Settings,
) -> anyhow::Result<bool> {
    let _only_replay = letters.lock_for_replay()?;
    let (mut damaged, mut skipped) = (0, 0);
    let mut source: Box<dyn Iterator<Item = io::Result<Letter>>> = match file {
        Some(path) => {
            let edited = read_edited(path)
                .map_err(|cause| anyhow!("nothing was sent from {path:?}: {cause}"))?;
            Box::new(edited.into_iter().filter(|it| filter.matches(it)).map(Ok))
        }
        None => Box::new(chosen(letters, filter, &mut damaged)?),
    };
    let (keys, memory) = (Keys::read(settings)?, Memory::new(settings.request_memory));
    let mut replay = Replay::new(Transport::new(settings, &keys, settings.max_connections, memory));
    // The call that is under way ends first, so that what it stores is removed too.
    let stop = stop_on_signals()?;
    let send = async {
        for letter in &mut source {
            let letter = letter?;
            if stop.is_cancelled() {
                bail!("interrupted");
            }
            let resend = match may_send(&letter) {
                true => Resend::of(&letter),
                false => {
                    Err("its client is not known to have the right to write it; see --force".into())
                }
            };
            match resend {
                Ok(resend) => replay.push(resend).await?,
                Err(cause) => {
                    eprintln!("letter {:?} was not sent: {cause}", letter.id);
                    skipped += 1;
                }
            }
        }
        replay.flush().await
    };
    let result = send.await;
    drop(source);
    report_damage(letters, damaged);
    let (stored, refused) = (replay.stored_count, replay.refused_count);
    eprintln!("{stored} stored, {refused} refused again, {skipped} not sent");
    if stored > 0 {
        let is_stored =
            |line: &Line| matches!(line, Line::Letter(it) if replay.stored.contains(&it.id));
        letters
            .remove(is_stored)
            .map_err(|cause| anyhow!("those that were stored are still listed: {cause}"))?;
    }
    result.map(|()| refused + skipped == 0)
}

fn read_edited(path: &Path) -> Result<Vec<Letter>, String> {
    let mut bytes = Vec::new();
    let read = match path == Path::new("-") {
        true => io::stdin().read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    read.map_err(|cause| cause.to_string()).and_then(|_| edited::read(&bytes))
}
