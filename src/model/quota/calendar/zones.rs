//! Interns time zones by number, so that a quota stays small and `Copy`. There are about 600.

use std::sync::{PoisonError, RwLock};

use jiff::tz::{TimeZone, TimeZoneDatabase};

use crate::util::error::{ConfigError, require};

pub(super) const UTC: u16 = 0;

/// Zone number `n` is at index `n - 1`.
static ZONES: RwLock<Vec<TimeZone>> = RwLock::new(Vec::new());

pub(super) fn number(name: &str) -> Result<u16, ConfigError> {
    if name.eq_ignore_ascii_case("UTC") {
        return Ok(UTC);
    }
    require!(
        cfg!(feature = "time-zones"),
        "this build has no time zones, so it cannot use {name:?}: turn on tower-weir's feature `time-zones`"
    );
    // `TimeZone::get` prefers the host's database if any crate enables jiff's default features, and
    // instances with different databases could disagree on a period's boundaries.
    let zone =
        TimeZoneDatabase::bundled().get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(
            || {
                ConfigError::new(format!(
                    "{name:?} is not a time zone: write one such as Asia/Tokyo or UTC"
                ))
            },
        )?;
    let mut zones = ZONES.write().unwrap_or_else(PoisonError::into_inner);
    let index = zones
        .iter()
        .position(|interned| interned.iana_name() == zone.iana_name())
        .unwrap_or_else(|| {
            zones.push(zone);
            zones.len() - 1
        });
    Ok(index as u16 + 1)
}

pub(super) fn get(number: u16) -> TimeZone {
    match usize::from(number).checked_sub(1) {
        None => TimeZone::UTC,
        Some(index) => ZONES.read().unwrap_or_else(PoisonError::into_inner)[index].clone(),
    }
}
