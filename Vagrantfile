# A virtual machine that runs the kernel tests on its own kernel.
#
#   vagrant up                                  create it and run them
#   vagrant rsync && vagrant provision          run them again after a change
#   PERFBPFD_BOX=debian/trixie64 vagrant up     another release
#   PERFBPFD_BOX=https://HOST/PATH.box vagrant up    a box by its URL, which may also begin with file://

require "digest"

box = ENV.fetch("PERFBPFD_BOX", "debian/bookworm64")
box_url = box if box.include?("://")

Vagrant.configure("2") do |config|
  # Vagrant files every box under a name, and never fetches a name twice. So each URL gets a name of its own.
  config.vm.box = box_url ? "perfbpfd-#{Digest::SHA256.hexdigest(box_url)[0, 12]}" : box
  config.vm.box_url = box_url if box_url
  config.vm.hostname = "perfbpfd"

  # A copy on the machine's own disk, so that it has its own .venv and root's files stay out of the checkout.
  config.vm.synced_folder ".", "/vagrant",
    type: "rsync",
    rsync__exclude: %w[.venv/ build/ dist/ *.egg-info/ __pycache__/ .*_cache/ .hypothesis/]

  %w[libvirt virtualbox].each do |name|
    config.vm.provider name do |machine|
      machine.cpus = 2
      machine.memory = 3072
    end
  end

  config.vm.provision "tools", type: "shell", inline: <<~SHELL
    set -eu
    cd /vagrant
    scripts/install-packages make
    make test-tools
  SHELL

  config.vm.provision "tests", type: "shell", env: { "PERFBPFD_DISPOSABLE_HOST" => "1" }, inline: <<~SHELL
    set -eu
    cd /vagrant
    scripts/kernel-tests native
    scripts/kernel-tests guest
  SHELL
end
