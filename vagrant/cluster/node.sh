# shellcheck shell=bash
# What makes a guest a node, whichever control plane it joins.

vm() {
    "$project/vagrant/vm" "$@"
}

# Takes the pods' subnet, and the Kubernetes programs to install beside davit.
install_node() {
    local program programs=()
    for program in "${@:2}"; do programs+=("$(type -P "$program")"); done
    vm put /usr/local/bin "$davit_bin"/davit{,-shim,-runtime} "${programs[@]}"
    vm put /opt/cluster "$project/packaging/davit.service" "$here"/guest/*
    vm ssh /opt/cluster/install-davit "$1"
}

nodes_are_ready() {
    kubectl wait nodes --all --for condition=Ready --timeout 5s &&
        kubectl get serviceaccount default
}
