//! `cargo run --release --manifest-path benches/Cargo.toml -- SUITE [ROW]`, where ROW keeps only
//! the rows whose names hold it. Each suite prints Markdown tables.

mod breadth;
#[path = "../../tests/it/support/busiest.rs"]
mod busiest;
mod decision;
mod fleet;
mod gateway;
mod governed;
mod guards;
mod layer;
mod nginx;
mod overload;
mod process;
mod relay;
mod replay;
mod reservations;
mod seam;
#[path = "../../tests/it/support/server.rs"]
mod server;
mod service;
mod shedding;
mod soak;
mod sockets;
mod timing;
mod traffic;
mod wrk;

const SUITES: &[(&str, fn())] = &[
    ("decision", decision::run),
    ("layer", layer::run),
    ("guards", guards::run),
    ("breadth", breadth::run),
    ("interfaces", fleet::interfaces::run),
    ("redis", fleet::run),
    ("prefetch", fleet::prefetch::run),
    ("metering", fleet::metering::run),
    ("reservations", reservations::run),
    ("overload", overload::run),
    ("shedding", shedding::run),
    ("gateway", gateway::run),
    ("replay", replay::run),
    ("sockets", sockets::run),
    ("soak", soak::run),
    ("nginx", nginx::run),
    ("seam", seam::run),
];

fn main() {
    let wanted = std::env::args().nth(1).unwrap_or_default();
    match SUITES.iter().find(|suite| suite.0 == wanted) {
        Some((_, run)) => run(),
        None if wanted == sockets::SERVE => sockets::serve(),
        None if wanted == overload::server::SERVE => overload::server::serve(),
        None if wanted == gateway::SERVE => gateway::serve(),
        None => {
            eprintln!("name a suite: {:?}", SUITES.iter().map(|it| it.0).collect::<Vec<_>>());
            std::process::exit(2);
        }
    }
}
