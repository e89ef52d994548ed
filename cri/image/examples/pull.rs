//! Pulls an image into a store, with no daemon, and prints its layers top-most first.

use std::path::PathBuf;

use davit_image::{Login, Options, Progress, Store};

#[tokio::main]
async fn main() -> Result<(), String> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [dir, name, config_dirs @ ..] = arguments.as_slice() else {
        return Err("usage: pull STORE_DIR IMAGE [REGISTRY_CONFIG_DIR...]".into());
    };
    let registry_config_dirs = config_dirs.iter().map(PathBuf::from).collect();
    let pull = async {
        let store =
            Store::open(dir.as_ref(), Options { registry_config_dirs, ..Options::default() })?;
        store.pull(&name.parse()?, &Login::default(), &Progress::default()).await?;
        Ok::<_, davit_image::Error>(store.lease(name))
    };
    if let Some((image, lease)) = pull.await.map_err(|error| error.to_string())? {
        println!("{} takes {} bytes", image.id, image.size);
        lease.dirs().iter().for_each(|dir| println!("{}", dir.display()));
    }
    Ok(())
}
