//! A [`Policy`] as it is written in a configuration.

use std::time::Duration;

use humantime_serde::Serde;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use super::policy::{Policy, PolicyError};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PolicyTable {
    failover: Option<bool>,
    fail_fast: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    load_factor: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exact_load_factor: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    warm_up: Option<Serde<Duration>>,
    candidate_count: Option<usize>,
    ejection_after: Option<u8>,
    backoff: Option<[Serde<Duration>; 2]>,
    trial_timeout: Option<Serde<Duration>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unresponsive_timeout: Option<Serde<Duration>>,
}

impl<'de> Deserialize<'de> for Policy {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_table(PolicyTable::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

impl Serialize for Policy {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let table = PolicyTable {
            failover: Some(self.has_failover()),
            fail_fast: Some(self.fails_fast()),
            load_factor: self.load_factor(),
            exact_load_factor: self.exact_load_factor(),
            warm_up: self.warm_up().map(Serde::from),
            candidate_count: Some(self.candidate_count()),
            ejection_after: Some(self.ejection_after()),
            backoff: Some(<[_; 2]>::from(self.backoff()).map(Serde::from)),
            trial_timeout: Some(self.trial_timeout().into()),
            unresponsive_timeout: self.unresponsive_timeout().map(Serde::from),
        };
        table.serialize(serializer)
    }
}

impl Policy {
    fn from_table(table: PolicyTable) -> Result<Self, PolicyError> {
        if table.load_factor.is_some() && table.exact_load_factor.is_some() {
            return Err(PolicyError("set `load_factor` or `exact_load_factor`, not both".into()));
        }
        let mut policy = Self::default();
        if table.failover == Some(false) {
            policy = policy.without_failover();
        }
        if table.fail_fast == Some(true) {
            policy = policy.failing_fast();
        }
        if let Some(factor) = table.load_factor {
            policy = policy.with_load_factor(factor)?;
        }
        if let Some(factor) = table.exact_load_factor {
            policy = policy.with_exact_load_factor(factor)?;
        }
        if let Some(count) = table.candidate_count {
            policy = policy.with_candidate_count(count)?;
        }
        if let Some(failure_count) = table.ejection_after {
            policy = policy.with_ejection_after(failure_count)?;
        }
        if let Some(period) = table.warm_up {
            policy = policy.with_warm_up(*period)?;
        }
        if let Some([first, max]) = table.backoff {
            policy = policy.with_backoff(*first, *max)?;
        }
        if let Some(timeout) = table.trial_timeout {
            policy = policy.with_trial_timeout(*timeout)?;
        }
        if let Some(timeout) = table.unresponsive_timeout {
            policy = policy.with_unresponsive_timeout(*timeout)?;
        }
        Ok(policy)
    }
}
