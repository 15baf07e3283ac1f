//! The command line.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use compact_ketama::{Percent, Replicas, Walk, analysis};

/// Shows what a fleet file does, and what a change to it will do, before it ships.
#[derive(Parser)]
#[command(
    name = "ketama",
    version,
    after_help = "Examples:
  ketama inspect fleet.toml                 Is the ring even?
  ketama plan fleet.toml --cv 1             How few points will do?
  ketama diff old.toml new.toml             What will this change move?
  ketama route fleet.toml /logo.png         Where does this key go?
  ketama import nginx.conf > fleet.toml     Start from what runs today.

Exit codes: 0 done; 1 a limit or a target was not met; 2 bad input."
)]
pub struct Args {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    Route(Route),
    Inspect(Inspect),
    Diff(Diff),
    Plan(Plan),
    Import(Import),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(ketama completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

#[derive(clap::Args)]
pub struct ClassOptions {
    /// Only the nodes that have all of these capabilities
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub need: Vec<String>,
}

#[derive(clap::Args)]
pub struct ReplicaOptions {
    /// The number of nodes that hold each key
    #[arg(long, value_name = "N", default_value = "1")]
    pub replicas: NonZeroUsize,
    /// Spread each key's replicas over zones or hosts, as far as the fleet allows
    #[arg(long, ignore_case = true)]
    pub spread: Option<Spread>,
}

impl ReplicaOptions {
    pub fn spread(&self) -> Option<compact_ketama::Spread> {
        self.spread.map(|spread| match spread {
            Spread::Zone => compact_ketama::Spread::Zone,
            Spread::EvenZones => compact_ketama::Spread::EvenZones,
            Spread::Host => compact_ketama::Spread::Host,
        })
    }

    pub fn to_copies(&self) -> analysis::Copies {
        let copies = analysis::Copies::new(self.replicas.get());
        match self.spread() {
            Some(spread) => copies.spread(spread),
            None => copies,
        }
    }

    /// Applies `--replicas` and `--spread` to one key's `walk`.
    pub fn select_replicas<'a, 'f, T>(&self, walk: Walk<'a, T>) -> Replicas<'a, 'f, T> {
        let replicas = walk.replicas(self.replicas.get());
        match self.spread() {
            Some(spread) => replicas.spread(spread),
            None => replicas,
        }
    }
}

/// Show where keys go
///
/// Prints a line for each key, with tabs between: the key, its nodes, its ring, and its previous
/// owner or "-". A key is what your proxy hashes: for ketama-proxy, the host and then the path.
/// Drained nodes are skipped.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ketama route fleet.toml example.com/logo.png example.com/app.js
  ketama route fleet.toml --need eu --replicas 3 --spread zone order:17
  ketama route fleet.toml --down cache-a:8080 < keys.txt")]
pub struct Route {
    /// The fleet file, .toml or .json
    pub fleet: PathBuf,
    /// The keys to route [default: one key per line from standard input]
    #[arg(value_name = "KEY")]
    pub keys: Vec<OsString>,
    #[command(flatten)]
    pub class: ClassOptions,
    /// Skip these nodes, as if they were down
    #[arg(long, value_name = "N1,N2", value_delimiter = ',')]
    pub down: Vec<String>,
    /// Route as a proxy at this site would
    #[arg(long, value_name = "S")]
    pub site: Option<String>,
    #[command(flatten)]
    pub copies: ReplicaOptions,
    /// Hash only a key's {tag}, as KeyHash::of_tag does, on a ring that has no hash_tag
    #[arg(long)]
    pub hash_tags: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Spread {
    Zone,
    Host,
    EvenZones,
}

/// Show how even a fleet's rings are
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ketama inspect fleet.toml
  ketama inspect fleet.toml --keys requests.txt
  ketama inspect fleet.toml --need eu,ssd --svg balance.svg")]
pub struct Inspect {
    /// The fleet file, .toml or .json
    pub fleet: PathBuf,
    #[command(flatten)]
    pub class: ClassOptions,
    #[command(flatten)]
    pub copies: ReplicaOptions,
    /// Count these requests, one key per line, instead of all possible keys; - is standard input
    #[arg(long, value_name = "FILE")]
    pub keys: Option<PathBuf>,
    /// List every node, however many there are
    #[arg(long)]
    pub all: bool,
    /// Also draw the nodes' loads
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

/// Show what a change, or a whole migration, moves
///
/// With two files, each is evaluated at its own migration percentage. Without --need, it also
/// reports on each capability that the change relabels or removes, and applies --max-moved to those
/// too. It exits with 1 on a new address that ketama-proxy would refuse, if it accepts all the old
/// ones.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ketama diff migration.toml --steps 10,50,100
  ketama diff live.toml proposed.toml --max-moved 5
  ketama diff live.toml proposed.toml --replicas 3 --spread zone")]
pub struct Diff {
    /// The current fleet file; without NEW, its migration is compared at 0% and 100%
    pub old: PathBuf,
    /// The fleet file after the change
    pub new: Option<PathBuf>,
    #[command(flatten)]
    pub class: ClassOptions,
    #[command(flatten)]
    pub copies: ReplicaOptions,
    /// Count these requests, one key per line, instead of all possible keys; - is standard input
    #[arg(long, value_name = "FILE")]
    pub keys: Option<PathBuf>,
    /// Exit with 1 if more than this percentage of keys moves
    #[arg(long, value_name = "PERCENT", value_parser = parse_fraction)]
    pub max_moved: Option<f64>,
    /// The percentages that the migration will stop at
    #[arg(long, value_name = "P1,P2", value_delimiter = ',', value_parser = parse_percent)]
    #[arg(default_value = "1,5,10,25,50,75,100", conflicts_with = "new")]
    pub steps: Vec<Percent>,
    /// Compare at this site [default: the site where the most keys move]
    #[arg(long, value_name = "S", requires = "new")]
    pub site: Option<String>,
}

/// Show how to save memory: with v3, and with fewer points
///
/// It plans for the nodes of the migration's target, if there is one. It builds the ring that it
/// recommends, and raises the multiple until that ring meets the target.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ketama plan fleet.toml
  ketama plan fleet.toml --cv 1 --svg plan.svg")]
pub struct Plan {
    /// The fleet file, .toml or .json
    pub fleet: PathBuf,
    /// The imbalance to allow the lightest node: the standard deviation of its load
    #[arg(long, value_name = "PERCENT", default_value = "2", value_parser = parse_fraction)]
    pub cv: f64,
    /// Also draw imbalance against the multiple
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

/// Print the fleet file for an nginx upstream or a twemproxy pool
///
/// The fleet places keys as that program does. Omitted settings are noted on standard error.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  ketama import /etc/nginx/conf.d/caches.conf > fleet.toml
  nginx -T | ketama import - --name caches > fleet.toml
  ketama import nutcracker.yml --name sessions > fleet.toml")]
pub struct Import {
    /// The configuration, or the output of nginx -T; - is standard input
    pub file: PathBuf,
    /// The configuration's format [default: twemproxy's for .yml or .yaml, and otherwise nginx's]
    #[arg(long, ignore_case = true)]
    pub format: Option<ImportFormat>,
    /// The upstream or pool, if there are several
    #[arg(long, visible_aliases = ["upstream", "pool"])]
    pub name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ImportFormat {
    Nginx,
    Twemproxy,
}

fn parse_number(text: &str) -> anyhow::Result<f64> {
    Ok(text.trim().trim_end_matches('%').parse()?)
}

/// Parses a percentage, such as `5` or `5%`, into a fraction from 0 to 1.
fn parse_fraction(text: &str) -> anyhow::Result<f64> {
    let percent = parse_number(text)?;
    anyhow::ensure!(
        (0.0..=100.0).contains(&percent),
        "the percentage must be from 0 to 100, got {percent}"
    );
    Ok(percent / 100.0)
}

fn parse_percent(text: &str) -> anyhow::Result<Percent> {
    Ok(Percent::new(parse_number(text)?)?)
}
