use std::{fmt, fs::File, io::Read, path::Path, str::FromStr, sync::Arc};

use serde::{Deserialize, Deserializer, de::Error};

use super::{
    check, describe, schema,
    yaml::{self, MAX_BYTES},
};
use crate::util::error::ConfigError;

/// A valid policy. Read it from YAML, or deserialize it from any self-describing serde format.
/// Needs feature `policy`.
///
/// `Display` says in plain words what each rule allows.
///
/// ```
/// let policy: tower_weir::Policy = "rules: [{ name: api, limits: [100/min] }]".parse()?;
/// assert!(policy.to_string().contains("at most 100"));
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Policy(pub(crate) Arc<schema::File>);

impl Policy {
    /// Reads a YAML file of up to 1 MiB. An error starts with the path, line and column.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        read(path).and_then(|bytes| Self::from_yaml(&bytes)).map_err(|error| in_file(path, &error))
    }

    pub(crate) fn from_yaml(bytes: &[u8]) -> Result<Self, ConfigError> {
        Self::checked(yaml::parse(bytes)?)
    }

    fn checked(file: schema::File) -> Result<Self, ConfigError> {
        check::file(&file).map(|()| Self(Arc::new(file)))
    }
}

pub(crate) fn read(path: &Path) -> Result<Vec<u8>, ConfigError> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map(|_| bytes)
        .map_err(|error| ConfigError::new(format!("cannot read the policy: {error}")))
}

pub(crate) fn in_file(path: &Path, error: &ConfigError) -> ConfigError {
    ConfigError::new(format!("{}: {error}", path.display()))
}

/// Reads YAML.
impl FromStr for Policy {
    type Err = ConfigError;

    fn from_str(yaml: &str) -> Result<Self, ConfigError> {
        Self::from_yaml(yaml.as_bytes())
    }
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let file = schema::File::deserialize(from).map_err(|error| {
            let text = error.to_string();
            let safe = yaml::redact_credentials(&text);
            if safe == text { error } else { D::Error::custom(safe) }
        })?;
        Self::checked(file).map_err(D::Error::custom)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.0.rules.iter().map(schema::RuleFields::name).collect();
        f.debug_struct("Policy").field("rules", &names).finish_non_exhaustive()
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe::file(&self.0, f)
    }
}
