//! The serialized forms of a ring's scheme and a node's stage.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use crate::key::hasher::KeyHasher;
use crate::placement::kind::{DEFAULT_PARTITIONS, Kind, Scheme};
#[cfg(feature = "memcached")]
use crate::placement::memcached::MemcachedClient;
use crate::router::overrides::Stage;

impl TryFrom<String> for Stage {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match &*name.to_ascii_lowercase() {
            "joining" => Ok(Self::Joining),
            "leaving" => Ok(Self::Leaving),
            _ => Err(format!("unknown stage {name:?}, expected \"joining\" or \"leaving\"")),
        }
    }
}

/// The serialized form of a [`Scheme`].
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { kind = \"v1\" }")]
struct RingTable {
    kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    point_multiple: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    partitions: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hash_tag: Option<String>,
}

/// Returns the element of `choices` that is called `name`, ignoring letter case. `field` is for the
/// error message.
fn parse_choice<V: Copy + ToString>(field: &str, name: &str, choices: &[V]) -> Result<V, String> {
    let matching_choice =
        choices.iter().find(|choice| choice.to_string().eq_ignore_ascii_case(name));
    matching_choice.copied().ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(V::to_string).collect();
        format!("unknown {field} {name:?}, expected one of {names:?}")
    })
}

impl RingTable {
    fn into_scheme(mut self) -> Result<Scheme, String> {
        let kind_name = self.kind.take().unwrap_or_else(|| "v1".into());
        let kind = self.take_kind(&kind_name)?;
        // `take_kind` took the fields that this kind uses, so any that remain are errors.
        let unused_fields = [
            (self.point_multiple.is_some(), "point_multiple", r#""v2", "v3" or "smooth""#),
            (self.partitions.is_some(), "partitions", r#""partitions""#),
            (self.client.is_some(), "client", r#""memcached""#),
        ];
        if let Some((_, field, kinds)) = unused_fields.into_iter().find(|&(is_set, ..)| is_set) {
            return Err(format!("`{field}` is for kind {kinds}, not {kind_name:?}"));
        }

        let hashers = [KeyHasher::CRC32, KeyHasher::XXH3, KeyHasher::MD5, KeyHasher::FNV1A_64];
        let mut hasher = match &self.key_hash {
            Some(name) => parse_choice("key_hash", name, &hashers)?,
            None => Scheme::from(kind).hasher,
        };
        if let Some(tag) = &self.hash_tag {
            let &[open, close] = tag.as_bytes() else {
                return Err(format!("`hash_tag` {tag:?} is not two bytes, such as \"{{}}\""));
            };
            hasher = hasher.with_tag([open, close]);
        }
        Ok(kind.hashed_with(hasher))
    }

    /// Builds the kind called `kind_name`, and removes the fields that it uses from `self`.
    fn take_kind(&mut self, kind_name: &str) -> Result<Kind, String> {
        #[cfg(feature = "v2")]
        let mut take_multiple =
            || self.point_multiple.take().unwrap_or(crate::placement::kind::DEFAULT_POINT_MULTIPLE);
        let kind_names = ["v1", "v2", "v3", "smooth", "memcached", "rendezvous", "partitions"];
        Ok(match parse_choice("kind", kind_name, &kind_names)? {
            "v1" => Kind::V1,
            #[cfg(feature = "v2")]
            "v2" => Kind::V2 { point_multiple: take_multiple() },
            #[cfg(feature = "v3")]
            "v3" => Kind::V3 { point_multiple: take_multiple() },
            #[cfg(feature = "v3")]
            "smooth" => Kind::Smooth { point_multiple: take_multiple() },
            #[cfg(feature = "memcached")]
            "memcached" => {
                use MemcachedClient::{Libmemcached, Spymemcached, Twemproxy};
                let message = concat!(
                    r#"kind "memcached" needs a `client`: "#,
                    r#""twemproxy", "libmemcached" or "spymemcached""#,
                );
                let clients = [Twemproxy, Libmemcached, Spymemcached];
                Kind::Memcached {
                    client: parse_choice("client", &self.client.take().ok_or(message)?, &clients)?,
                }
            }
            "rendezvous" => Kind::Rendezvous,
            "partitions" => {
                Kind::Partitions { count: self.partitions.take().unwrap_or(DEFAULT_PARTITIONS) }
            }
            kind => {
                let feature = kind.replace("smooth", "v3");
                return Err(format!(
                    "kind {kind:?} needs the `{feature}` feature, which this build lacks"
                ));
            }
        })
    }

    fn from_scheme(Scheme { kind, hasher }: Scheme) -> Result<Self, &'static str> {
        let client = match kind {
            #[cfg(feature = "memcached")]
            Kind::Memcached { client } => Some(client.to_string()),
            _ => None,
        };
        let is_default_hasher = hasher.name() == Scheme::from(kind).hasher.name();
        let tag = hasher.tag().map(|tag| String::from_utf8(tag.into())).transpose();
        let hash_tag = tag.map_err(|_| "a fleet file's `hash_tag` must be UTF-8")?;
        Ok(Self {
            kind: Some(kind.name().into()),
            point_multiple: kind.point_multiple().filter(|_| kind != Kind::V1),
            partitions: kind.partitions(),
            client,
            key_hash: (!is_default_hasher).then(|| hasher.name().into()),
            hash_tag,
        })
    }
}

/// As the fleet file's `[ring]` table.
impl<'de> Deserialize<'de> for Scheme {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        RingTable::deserialize(deserializer)?.into_scheme().map_err(D::Error::custom)
    }
}

/// As the fleet file's `[ring]` table.
impl Serialize for Scheme {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RingTable::from_scheme(*self).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}
