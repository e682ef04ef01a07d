//! The behaviour that every [`Backend`] must show. Needs feature `conformance`.
//!
//! ```
//! use tower_weir::{Memory, SlidingLog, conformance};
//!
//! # #[tokio::main] async fn main() {
//! conformance::run(|_name, quota| Memory::new(SlidingLog, quota)).await;
//! conformance::run_extended(|_name, quota| Memory::new(SlidingLog, quota)).await;
//! # }
//! ```

mod app;
mod calendars;
mod key_client;
mod limits;
mod operations;
mod reservations;
mod responses;

use std::sync::Arc;

use crate::{Backend, Quota};
use app::Case;

/// Runs the cases concurrently, and panics with the name of the first in the list that fails.
macro_rules! run_cases {
    ($backend:ident; $($module:ident::$case:ident,)*) => {{
        let make: app::Factory = Arc::new(move |name, quota| Arc::new($backend(name, quota)));
        let tasks = [$({
            let case = Case { name: stringify!($case), make: make.clone() };
            (case.name, tokio::spawn($module::$case(case)))
        }),*];
        for (name, task) in tasks {
            task.await.unwrap_or_else(|error| panic!("the backend failed `{name}`: {error}"));
        }
    }};
}

/// Runs the basic cases through an axum router, in about a second of real time. Needs feature
/// `conformance`.
///
/// `backend` makes an empty backend for a quota. No two calls give the same name, so it can keep
/// cases apart in a shared store. The algorithm must be one that does not delay.
///
/// # Panics
/// When the backend does something wrong, with the name of the case.
pub async fn run<B: Backend>(backend: impl Fn(&str, Quota) -> B + Send + Sync + 'static) {
    run_cases![
        backend;
        limits::each_key_gets_exactly_its_limit,
        limits::a_count_of_zero_refuses_everything,
        limits::several_limits_are_all_or_nothing,
        limits::costs_are_charged_whole_or_not_at_all,
        limits::a_new_plan_or_quota_keeps_what_was_used,
        limits::a_failed_lookup_falls_back_and_starts_no_ban,
        limits::exempt_and_switched_off_requests_are_not_counted,
        limits::a_dry_run_counts_but_changes_nothing,
        limits::the_direct_limiter_shares_the_pool,
        limits::waiters_go_in_order,
        responses::an_estimate_is_settled_up_or_down,
        responses::parallel_guesses_cannot_outrun_the_limit,
        responses::a_success_or_a_hang_up_wipes_nothing,
        responses::a_ban_is_not_extended,
        responses::only_a_counted_response_starts_a_ban,
    ];
}

/// Runs the cases that [`run`] lacks, in about three seconds of real time: blocks, quotes, resets,
/// usage, calendar limits, guessed limits and reservations. Needs feature `conformance`.
///
/// `backend` is as for [`run`], and gets none of the same names. It must implement
/// [`Backend::apply_with`], and its clock must be within half a second of the system's.
///
/// # Panics
/// When the backend does something wrong, with the name of the case.
pub async fn run_extended<B: Backend>(backend: impl Fn(&str, Quota) -> B + Send + Sync + 'static) {
    run_cases![
        backend;
        operations::a_block_keeps_the_later_deadline,
        operations::a_block_expires_and_keeps_the_usage,
        operations::a_quote_tests_its_cost_and_charges_nothing,
        operations::a_refund_from_before_a_reset_has_no_effect,
        operations::a_settlement_bans_only_a_full_key,
        operations::usage_includes_the_overage,
        operations::guessed_limits_create_no_debt,
        calendars::a_calendar_limit_rejects_until_its_period_ends,
        calendars::a_calendar_limit_counts_in_64_bits,
        calendars::the_previous_period_stays_readable,
        calendars::only_known_limits_fix_the_end_of_a_period,
        reservations::an_open_reservation_counts_and_causes_a_short_wait,
        reservations::only_the_reserved_amount_shortens_a_wait,
        reservations::a_renewal_changes_the_reserved_amount,
        reservations::a_repeated_close_changes_nothing,
        reservations::an_abandoned_charge_counts_and_starts_no_ban,
        reservations::only_committed_charges_start_a_ban,
        reservations::a_close_decides_the_ban_for_its_next_cost,
        reservations::a_reset_ends_open_reservations,
        reservations::requests_in_flight_cause_a_retry_and_no_ban,
    ];
}
