//! A Pingora user's program. It prints each key's backend, and knows nothing of compact-ketama.

use std::{collections::BTreeSet, sync::Arc};

use pingora_load_balancing::Backend;
use pingora_load_balancing::selection::consistent::KetamaConfig;
use pingora_load_balancing::selection::{BackendIter, BackendSelection, Consistent};

fn main() {
    let create_backend = |n| Backend::new_with_weight(&format!("10.0.0.{n}:80"), n).unwrap();
    let backends: BTreeSet<_> = (1..10).map(create_backend).collect();
    for point_multiple in [None, Some(16)] {
        let config = KetamaConfig { point_multiple };
        let selector = Arc::new(Consistent::build_with_config(&backends, &config));
        for key in 0..2000 {
            let mut order = selector.iter(key.to_string().as_bytes());
            println!("{:?}", [(); 3].map(|()| order.next().unwrap().addr.to_string()));
        }
    }
}
