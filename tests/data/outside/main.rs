//! A user's program, which `scripts/check-package` builds with each set of features.

use compact_ketama::{Kind, Node, Percent, Ring, Router, Side};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    #[cfg(feature = "v2")]
    let next = Kind::V2 { point_multiple: 16 };
    #[cfg(not(feature = "v2"))]
    let next = Kind::Rendezvous;

    let router = Router::new(Ring::new(Kind::V1, ["a", "b", "c"].map(Node::new))?);
    router.begin(next, [])?;
    router.set_percent(Percent::FULL)?;
    assert_eq!(router.route("/logo.png").side(), Side::Next);
    router.commit()?;

    #[cfg(feature = "serde")]
    {
        use compact_ketama::config::{Fleet, Format};
        let fleet = Fleet::parse("nodes = [{ name = 'a' }]", Format::Toml)?;
        assert_eq!(fleet.router::<String>(None)?.route("/logo.png").walk().count(), 1);
    }
    println!("migrated to {}", router.snapshot().current().kind());
    Ok(())
}
