# shellcheck shell=bash
# One node in the VM. The control plane runs on the host, where it need not be emulated, and the
# VM's ssh connection carries the traffic both ways.

# The API server reaches a kubelet by the node's name, and this one's port is forwarded to the host.
node_name=localhost

up_single() {
    say "starting the control plane and the VM"
    start_registries
    make_credentials
    start_control_plane
    vm up
    say "installing davit and the kubelet"
    install_node 10.244.0.0/24 "${own_kubelet:-kubelet}" kube-proxy coredns
    [[ ${CLUSTER_RUNTIME:-davit} == davit ]] || use_containerd "$CLUSTER_RUNTIME"
    push_images
    vm put /etc/kubernetes "$dir"/{kubelet.conf,kube-proxy.conf,coredns.conf,pki/ca.crt}
    connect_single
    vm ssh /opt/cluster/start-node "$node_name" "$(port kubelet)" "$(port api)"
    say "waiting for the node"
    await "the node" nodes_are_ready
}

use_containerd() {
    "$project/vagrant/put-programs" containerd containerd-shim-runc-v2 "$1"
    vm ssh /opt/cluster/use-containerd "$1"
}

connect_single() {
    connect_registries
    vm tunnel -R "$(port api):127.0.0.1:$(port api)"
    vm tunnel -L "127.0.0.1:$(port kubelet):127.0.0.1:$(port kubelet)"
}

make_credentials() {
    local config=(--config "$dir/kubeadm.yml") phase
    cat >"$dir/kubeadm.yml" <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 10.0.2.15, bindPort: $(port api)}
nodeRegistration: {name: $node_name, criSocket: 'unix:///run/davit/davit.sock'}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubernetes_version)
certificatesDir: '$dir/pki'
controlPlaneEndpoint: 127.0.0.1:$(port api)
encryptionAlgorithm: ECDSA-P256
END
    for phase in ca apiserver apiserver-kubelet-client sa; do
        kubeadm init phase certs "$phase" "${config[@]}" >/dev/null
    done
    kubeconfig admin --org system:masters >"$dir/admin.conf"
    kubeconfig "system:node:$node_name" --org system:nodes >"$dir/kubelet.conf"
    kubeconfig system:kube-proxy >"$dir/kube-proxy.conf"
    kubeconfig coredns >"$dir/coredns.conf"
}

kubeconfig() {
    kubeadm kubeconfig user --config "$dir/kubeadm.yml" --client-name "$@"
}

start_control_plane() {
    local client=(--kubeconfig admin.conf --leader-elect=false --secure-port 0)
    # These are Unix sockets in the cluster's directory, which only its owner can enter.
    start_service etcd etcd --data-dir etcd --listen-peer-urls unix://peer:0 \
        --listen-client-urls unix://client:0 --advertise-client-urls unix://client:0
    start_service kube-apiserver kube-apiserver --etcd-servers unix://client:0 \
        --bind-address 127.0.0.1 --secure-port "$(port api)" \
        --advertise-address 10.0.2.15 --endpoint-reconciler-type none \
        --tls-cert-file pki/apiserver.crt --tls-private-key-file pki/apiserver.key \
        --client-ca-file pki/ca.crt --authorization-mode Node,RBAC --anonymous-auth=false \
        --kubelet-client-certificate pki/apiserver-kubelet-client.crt \
        --kubelet-client-key pki/apiserver-kubelet-client.key \
        --kubelet-preferred-address-types Hostname --allow-privileged \
        --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file pki/sa.pub --service-account-signing-key-file pki/sa.key \
        --service-cluster-ip-range 10.96.0.0/16
    await "the API server" kubectl get --raw /readyz
    kubectl create clusterrolebinding kubelet-client --clusterrole system:kubelet-api-admin \
        --user kube-apiserver-kubelet-client >/dev/null
    kubectl create clusterrole coredns --verb list,watch \
        --resource namespaces,services,endpoints,endpointslices.discovery.k8s.io >/dev/null
    kubectl create clusterrolebinding coredns --clusterrole coredns --user coredns >/dev/null
    publish_api_server
    start_service kube-controller-manager kube-controller-manager "${client[@]}" \
        --root-ca-file pki/ca.crt --service-account-private-key-file pki/sa.key
    start_service kube-scheduler kube-scheduler "${client[@]}"
}

# Points the `kubernetes` Service at the node's api-relay.socket.
publish_api_server() {
    kubectl create --filename - >/dev/null <<END
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
addressType: IPv4
ports: [{name: https, port: 6443}]
endpoints: [{addresses: [10.0.2.15], conditions: {ready: true}}]
END
}
