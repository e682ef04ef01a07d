//! One item of `limits` or of a plan.

use super::values::{Span, from_text, parse_integer};
use crate::{
    algorithm::Kind,
    model::{Calendar, MAX_CALENDAR_COUNT, Quota},
    util::error::ConfigError,
};

from_text!(Rate: "a limit such as 100/min");

/// A limit as it is written. Its meaning can depend on the rule's algorithm and time zone.
#[derive(Clone, Copy)]
pub(crate) enum Rate {
    /// `100/min`, `5/10s burst 20`, or in a plan `unlimited`.
    Plain(Quota),
    /// `1000/calendar month`.
    Calendar { count: u64, calendar: Calendar },
    /// `1000/month` or `1000/year`: the calendar's on `fixed-window`, and elsewhere `plain`, which
    /// has the average length. That is `None` if the count is past 32 bits.
    Bare { count: u64, calendar: Calendar, plain: Option<Quota> },
}

impl Rate {
    fn parse(text: &str) -> Result<Self, ConfigError> {
        if text.eq_ignore_ascii_case("unlimited") {
            return Ok(Self::Plain(Quota::unlimited()));
        }
        let invalid = |what: &str| {
            ConfigError::new(format!(
                "{text:?} is not a limit ({what}): write COUNT/PERIOD, such as 10/s, 100/min, 5/10s, 1000/h or 1000/calendar month"
            ))
        };
        let (count, rest) = (text.split_once('/').or_else(|| text.split_once(" per ")))
            .ok_or_else(|| invalid("it has no period"))?;
        let (period, burst) =
            rest.split_once("burst").map_or((rest, None), |(period, burst)| (period, Some(burst)));
        // nginx writes 10r/s.
        let (count, period) = (count.trim().trim_end_matches('r'), period.trim());
        let count_up_to = |max: u64| {
            (parse_integer::<u64>(count).filter(|&count| count <= max))
                .ok_or_else(|| invalid(&format!("the count must be a whole number up to {max}")))
        };
        let plain = || {
            let count = count_up_to(u32::MAX.into())? as u32;
            let one = if period.starts_with(char::is_alphabetic) { "1" } else { "" };
            let period = Span::parse(&format!("{one}{period}"))
                .map_err(|_| invalid("the period is unclear"))?;
            let quota = Quota::new(count, period.0)?;
            match burst.map(parse_integer) {
                None => Ok(quota),
                Some(Some(burst @ 1..)) => Ok(quota.burst(burst).retag()),
                Some(_) => Err(invalid("the burst must be a whole number from 1")),
            }
        };

        let words = period.to_lowercase();
        if let Some(unit) = words.strip_prefix("calendar") {
            let calendar = calendar(unit.trim_start_matches([' ', '-', '_']))
                .ok_or_else(|| invalid("a calendar has a day, week, month or year"))?;
            if burst.is_some() {
                return Err(invalid("a calendar limit has no burst"));
            }
            return Ok(Self::Calendar { count: count_up_to(MAX_CALENDAR_COUNT)?, calendar });
        }
        match calendar(&words).filter(|_| matches!(&*words, "month" | "year")) {
            Some(calendar) => Ok(Self::Bare {
                count: count_up_to(MAX_CALENDAR_COUNT)?,
                calendar,
                plain: if burst.is_some() { Some(plain()?) } else { plain().ok() },
            }),
            None => plain().map(Self::Plain),
        }
    }

    /// What it means in a rule with this algorithm and time zone.
    pub(crate) fn quota(&self, kind: Kind, zone: &str) -> Result<Quota, ConfigError> {
        let has_burst =
            |quota: Quota| quota.limits().iter().any(|limit| limit.burst() != limit.count());
        match *self {
            Self::Plain(quota) => Ok(quota),
            // A burst is kept, so that the check on windows rejects it.
            Self::Bare { plain: Some(quota), .. }
                if kind != Kind::FixedWindow || has_burst(quota) =>
            {
                Ok(quota)
            }
            Self::Bare { count, calendar, .. } if kind != Kind::FixedWindow => {
                Err(ConfigError::new(format!(
                    "only a calendar limit counts past {}: write {}",
                    u32::MAX,
                    Quota::calendar(count, calendar).limits()[0]
                )))
            }
            Self::Calendar { count, calendar } | Self::Bare { count, calendar, .. } => {
                Ok(Quota::calendar(count, calendar.in_zone(zone)?))
            }
        }
    }
}

fn calendar(unit: &str) -> Option<Calendar> {
    let all = [Calendar::day(), Calendar::week(), Calendar::month(), Calendar::year()];
    all.into_iter().find(|calendar| calendar.unit_name() == unit)
}
